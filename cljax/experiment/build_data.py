"""Turns a resolved `Config` into data sets, streams and a layout."""

import functools
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from cljax import data
from cljax.checks import InputError, require
from cljax.data import Dataset, Domain, Stream
from cljax.data.datasets import subsampled
from cljax.data.splits import TRAIN, VAL
from cljax.experiment.config import Config, dataset_names
from cljax.methods.registry import method_named

_BATCH_SETTINGS = ("batch_size", "order", "pieces", "overlap", "epochs", "task_incremental")
_EPISODE_SETTINGS = (
    "episodes", "meta_batch", "ways", "shots", "queries", "test_episodes", "test_queries",
    "switch_every",
)  # fmt: skip
_READING = ("split_seed", "regression", "image_size", "class_depth", "label_column", "decimal")
_LEAST_STEPS = 300


def datasets_of(config: Config, data_dir: str | None) -> list[Dataset]:
    """The data sets, in the order of their stages."""
    values = config.settings
    if not config.sources:
        names = dataset_names(config.preset, values)
        return [_dataset(name, data_dir, values.get("examples", 0)) for name in names]
    places = {source: _place(source) for source in config.sources}
    loaded: dict[str, Dataset] = {}
    for source, place in places.items():
        if place not in loaded:
            found = data.load(source, data_dir, **reading_of(config))
            if any(found.name == other.name for other in loaded.values()):
                found = replace(found, name=f"{found.name} ({len(loaded) + 1})")
            examples = values.get("examples", 0)
            loaded[place] = subsampled(found, examples=examples) if examples else found
    datasets = data.aligned([loaded[places[source]] for source in config.sources])
    if datasets[0].targets is None and len(datasets[0].class_names) < 2:
        raise InputError(f"every example of {datasets[0].name} has one label: check the labels")
    return datasets


def reading_of(config: Config) -> dict[str, Any]:
    """The arguments with which `data.load` reads a user's source for this experiment."""
    values = config.settings
    found = {name: values[name] for name in _READING if name in values}
    found["ignore_columns"] = [name for name in values.get("ignore_columns", "").split(",") if name]
    if config.family == "stream":
        return found | {"split_by": "example"}
    return found | {"split_by": "class", "ways": values["ways"]}


def _place(source: str) -> str:
    return os.path.realpath(Path(source).expanduser()) if os.path.exists(source) else source


@functools.lru_cache(maxsize=8)
def _dataset(name: str, data_dir: str | None, examples: int) -> Dataset:
    loaded = data.load(name, data_dir)
    return subsampled(loaded, examples=examples) if examples else loaded


def fitted(config: Config, datasets: Sequence[Dataset]) -> Config:
    """Chooses, from a user's data, the settings that were left to it."""
    values, shape = config.settings, datasets[0].x.shape[1:]
    if not config.needs.optimizer:
        return config
    network = values["network"] or ("conv4" if len(shape) == 3 and min(shape[:2]) >= 16 else "mlp")
    found = {"network": network, "width": values["width"] or (100 if network == "mlp" else 32)}
    if values.get("epochs", 1) is None:
        stages = values["stages"] if values["scenario"] == "splits" else 1
        examples = min(int(np.sum(each.split == TRAIN)) for each in datasets) / stages
        found["epochs"] = int(np.ceil(_LEAST_STEPS / np.ceil(examples / values["batch_size"])))
    return config.with_settings(found)


def validating(config: Config, datasets: Sequence[Dataset]) -> list[Dataset]:
    """The data sets with a validation split, if the experiment reports on one and they lack it."""
    if config.family == "episodic" or config.settings["test_split"] == "test":
        return list(datasets)
    done = {d: d if VAL in d.split else data.with_validation(d) for d in dict.fromkeys(datasets)}
    return [done[each] for each in datasets]


def stream_of(config: Config, datasets: Sequence[Dataset], seed: int) -> Stream:
    values, domains = config.settings, _domains(config, datasets, seed)
    options = {"seed": seed, "test_split": values["test_split"]}
    if config.family == "episodic":
        options |= {name: values[name] for name in _EPISODE_SETTINGS}
        cumulative = method_named(config.method).feed == "cumulative"
        stream = data.episode_stream(domains, cumulative=cumulative, **options)
    else:
        names, held_out = [domain.name for domain in domains], []
        if values["held_out"] != "none":
            angle = f"{values['held_out']}°"
            held_out = [angle if angle in names else values["held_out"]]
            require("domain to hold out", held_out[0], names)
        options |= {name: config.general(name) for name in _BATCH_SETTINGS}
        stream = data.batch_stream(domains, held_out=held_out, **options)
    return data.on_host(stream) if values["on_host"] else stream


def _domains(config: Config, datasets: Sequence[Dataset], seed: int) -> list[Domain]:
    scenario = config.settings.get("scenario", config.preset.scenario)
    count, first = config.settings.get("stages", config.preset.count), datasets[0]
    if scenario == "angles":
        return data.rotated(first, angles=range(0, 151, 25))
    if scenario == "rotations":
        angles = np.random.default_rng(seed).uniform(0, 180, int(count)).tolist()
        domains = data.rotated(first, angles=angles)
        return [replace(d, name=f"rotation {i + 1}") for i, d in enumerate(domains)]
    if scenario == "permutations":
        return data.permuted(first, count=count, seed=seed)
    if scenario == "splits":
        return data.split(first, count=count)
    return [data.whole(each) for each in datasets]
