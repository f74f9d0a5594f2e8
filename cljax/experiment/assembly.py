"""Turns a resolved `Config` into streams, learners and a layout."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import numpy as np
import optax

from cljax import data, networks, trees
from cljax.checks import InputError
from cljax.data import Dataset, Domain, Stream
from cljax.data.datasets import subsampled
from cljax.experiment.presets import BENCHMARKS, Benchmark
from cljax.experiment.settings import Config, dataset_names, flag, is_tunable, require
from cljax.layout import Layout
from cljax.methods.registry import METHODS
from cljax.records import Run
from cljax.types import Learner, Model

_BATCH_SETTINGS = ("batch_size", "order", "pieces", "overlap", "epochs", "task_incremental")
_EPISODE_SETTINGS = (
    "episodes", "meta_batch", "ways", "shots", "queries", "test_episodes", "test_queries",
)  # fmt: skip
_MOST_RUNS_PER_DEVICE = 32
_layout = functools.cache(Layout)  # Experiments in one process then share compiled programs.


def datasets_of(config: Config, data_dir: str | None) -> list[Dataset]:
    """The benchmark's data sets, in the order of their stages."""
    values = config.settings
    validation = config.family == "stream" and values["test_split"] == "val"
    names = dataset_names(BENCHMARKS[config.benchmark], values)
    return [_dataset(name, data_dir, values.get("examples", 0), validation) for name in names]


@functools.lru_cache(maxsize=8)
def _dataset(name: str, data_dir: str | None, examples: int, validation: bool) -> Dataset:
    if validation:
        return data.with_validation(_dataset(name, data_dir, examples, False))
    loaded = data.load(name, data_dir)
    return subsampled(loaded, examples=examples) if examples else loaded


def stream_of(config: Config, datasets: list[Dataset], seed: int) -> Stream:
    values = config.settings
    common = {"seed": seed, "test_split": values["test_split"]}
    if config.family == "episodic":
        options = {name: values[name] for name in _EPISODE_SETTINGS}
        cumulative = METHODS[config.method].feed == "cumulative"
        return data.episode_stream(datasets, cumulative=cumulative, **common, **options)
    domains = _domains(BENCHMARKS[config.benchmark], datasets[0], seed)
    names, held_out = [domain.name for domain in domains], []
    if values["held_out"] != "none":
        angle = f"{values['held_out']}°"
        held_out = [angle if angle in names else values["held_out"]]
        require("domain to hold out", held_out[0], names)
    options = {name: values[name] for name in _BATCH_SETTINGS}
    return data.batch_stream(domains, held_out=held_out, **common, **options)


def _domains(benchmark: Benchmark, dataset: Dataset, seed: int) -> list[Domain]:
    if benchmark.scenario == "angles":
        return data.rotated(dataset, angles=range(0, 151, 25))
    if benchmark.scenario == "rotations":
        angles = np.random.default_rng(seed).uniform(0, 180, benchmark.count).tolist()
        domains = data.rotated(dataset, angles=angles)
        return [replace(d, name=f"rotation {i + 1}") for i, d in enumerate(domains)]
    if benchmark.scenario == "permutations":
        return data.permuted(dataset, count=benchmark.count, seed=seed)
    return data.split(dataset, count=benchmark.count)


def run_of(config: Config, stream: Stream, seed: int, episode_devices: int = 1) -> Run:
    """A run whose float settings are traced, so that it shares programs with others."""
    values, method = config.settings, METHODS[config.method]
    for name, value in values.items():
        if isinstance(value, list) and len(value) != len(stream.stages):
            raise InputError(
                f"{flag(name)} has {len(value)} values for {len(stream.stages)} stages: "
                "give one value, or one for each stage"
            )
    network = values["network"], stream.classes, values["width"], values["dtype"]
    model = _model(*network, values.get("augment", False))

    def recipe(stage: int) -> Callable[[], Learner]:
        static, traced = {}, {}
        for name in ("learning_rate", *method.settings):
            value = values[name][stage] if isinstance(values[name], list) else values[name]
            # Float32 blurs a level as near 1 as alpha's, so it is traced only if it is swept.
            if is_tunable(config.method, name) and (name != "alpha" or name in config.sweep):
                traced[name] = np.float32(value)
            else:
                static[name] = value
        if "chunk_size" in static:  # The flag counts for one device, the factory for all.
            static["chunk_size"] = (static["chunk_size"] or trees.prefers_loops()) * episode_devices
        build = _builder(config.method, model, values["optimizer"], tuple(static.items()))
        return jax.tree_util.Partial(build, **traced)

    return Run(recipes=[recipe(s) for s in range(len(stream.stages))], stream=stream, seed=seed)


@functools.cache
def _model(network: str, classes: int, width: int, dtype: str, augment: bool) -> Model:
    model = getattr(networks, network)(classes, width=width, dtype=dtype)
    return networks.with_augmentation(model, networks.crop_and_flip) if augment else model


@functools.cache
def _builder(
    method: str, model: Model, optimizer: str, static: tuple[tuple[str, Any], ...]
) -> Callable[..., Learner]:
    factory = METHODS[method].load()

    def build(learning_rate: Any, **traced: Any) -> Learner:
        return factory(model, getattr(optax, optimizer)(learning_rate), **dict(static), **traced)

    return build


def layout_of(family: str, runs: int, devices: int = 0, runs_per_device: int = 0) -> Layout:
    """Spreads the runs over the devices, or the meta-batch if there are too few runs."""
    present = jax.devices()
    if devices > len(present):
        raise InputError(f"--devices {devices} is more than the {len(present)} that JAX finds")
    if devices and jax.process_count() > 1:
        raise InputError("a run on several hosts uses all their devices: drop --devices")
    used = present[: devices or len(present)]
    if family == "episodic" and runs < len(used):
        return _layout(tuple(used), spread="episodes")
    if jax.process_count() == 1:
        used = used[:runs]
    if not runs_per_device:
        # An episodic run fills an accelerator by itself; on a CPU, a vmap would undo every cond.
        runs_per_device = (
            1 if family == "episodic" or trees.prefers_loops() else _MOST_RUNS_PER_DEVICE
        )
    return _layout(tuple(used), runs_per_device=min(runs_per_device, -(-runs // len(used))))
