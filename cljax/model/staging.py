"""Cuts data sets into the stages and tests of a stream, as a `Spec` says."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from cljax import data
from cljax.checks import InputError, Kind, require
from cljax.data import Dataset, Domain, Schema, Stream, limits
from cljax.data.readers.contents import Options
from cljax.data.splits import TRAIN
from cljax.methods.registry import method_named
from cljax.model.spec import Spec

S = TypeVar("S", bound=Spec)

VIEWS = ("angles", "rotations", "permutations")
"""The scenarios that rearrange each input's pixels."""


def schema_of(dataset: Dataset) -> Schema:
    """The one that a data set was read by, or else that of its arrays as they are."""
    if dataset.schema:
        return dataset.schema
    options = Options(standardize=False, regression=dataset.targets is not None)
    found = Schema(shape=dataset.x.shape[1:], dtype=dataset.x.dtype.name, options=options)
    if dataset.targets is None:
        return replace(found, class_names=dataset.class_names)
    return found.with_targets(dataset.targets)


def fitted(spec: S, datasets: Sequence[Dataset], *, is_first: bool = True) -> S:
    """Chooses, from the data, the settings that were left to them.

    Args:
        is_first: Whether the state is yet to be made. A memory's size cannot change later.
    """
    each = method_named(spec.method).sized_by_class and spec.settings.get("memory_per_class")
    if each and is_first:
        if datasets[0].targets is not None:
            raise InputError("a regression has no classes, so it takes no --memory-per-class")
        classes = len(datasets[0].class_names) + spec.spare_outputs
        spec = spec.with_settings({"memory_size": each * classes})
    stages = spec.settings["stages"] if spec.settings.get("scenario") == "splits" else 1
    examples = min(int(np.sum(each.split == TRAIN)) for each in datasets) / stages
    return spec.fitted_to(datasets[0].x.shape[1:], examples)


def scenario_of(spec: Spec) -> str:
    return spec.settings.get("scenario", spec.preset.scenario)


def cut(spec: Spec, datasets: Sequence[Dataset], seed: int, first_seed: int) -> list[Domain]:
    """The domains that the scenario makes.

    Args:
        first_seed: Decides a random order of classes. Seeds train side by side, so their stages
            must be alike.
    """
    scenario, first = scenario_of(spec), datasets[0]
    count = spec.settings.get("stages") or spec.preset.count
    limits.check_stages(count)
    if scenario == "angles":
        return data.rotated(first, angles=range(0, 151, 25))
    if scenario == "rotations":
        angles = np.random.default_rng(seed).uniform(0, 180, int(count)).tolist()
        domains = data.rotated(first, angles=angles)
        return [replace(d, name=f"rotation {i + 1}") for i, d in enumerate(domains)]
    if scenario == "permutations":
        return data.permuted(first, count=count, seed=seed)
    if scenario == "splits":
        order = spec.general("class_order")
        return data.split(
            first,
            count=count,
            first=spec.general("first_classes"),
            order=int(order) if order.isdecimal() else order,
            seed=first_seed,
        )
    return [data.whole(each) for each in datasets]


def stream_of(
    spec: Spec,
    domains: Sequence[Domain],
    seed: int,
    earlier: Sequence[Domain] = (),
    learnt: Sequence[str] = (),
) -> Stream:
    """The stream of some domains.

    Args:
        earlier: Domains of earlier runs, which are only tested, and come first.
        learnt: The names of those among them that were trained on.
    """
    values = spec.settings
    held_out = [domain.name for domain in earlier]
    # Each week's file may have the same name.
    domains = [*earlier, *(replace(d, name=unused_name(d.name, held_out)) for d in domains)]
    options: dict[str, Any] = spec.of_kind(Kind.FEEDS) | {
        "seed": seed,
        "test_split": values["test_split"],
    }
    if spec.family == "episodic":
        cumulative = method_named(spec.method).feed == "cumulative"
        stream = data.episode_stream(domains, cumulative=cumulative, held_out=held_out, **options)
    else:
        if values["held_out"] != "none":
            names, angle = [domain.name for domain in domains], f"{values['held_out']}°"
            held_out.append(angle if angle in names else values["held_out"])
            require("domain to hold out", held_out[-1], names)
        stream = data.batch_stream(domains, held_out=held_out, **options)
    stream = replace(stream, learnt=tuple(learnt), test_on=spec.general("test_on"))
    return data.on_host(stream) if values["on_host"] else stream


def unused_name(name: str, taken: Sequence[str]) -> str:
    names = itertools.chain([name], (f"{name} ({number})" for number in itertools.count(2)))
    return next(each for each in names if each not in taken)
