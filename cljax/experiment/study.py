"""An experiment from start to end: the sweep, if there is one, and then a run for each seed."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from cljax.data import Dataset, Stream
from cljax.engine.history import Record
from cljax.experiment import build_data, build_learner
from cljax.experiment.config import Config
from cljax.experiment.executor import Executor
from cljax.experiment.presets import Values
from cljax.experiment.request import Options, RunFailed


def streams_of(config: Config, datasets: Sequence[Dataset]) -> dict[int, Stream]:
    datasets = build_data.validating(config, datasets)
    streams = {seed: build_data.stream_of(config, datasets, seed) for seed in config.seeds}
    build_learner.run_of(config, streams[config.seeds[0]], 0).recipes[
        0
    ]()  # Bad settings show here.
    return streams


def run_seeds(
    config: Config,
    streams: dict[int, Stream],
    executor: Executor,
    options: Options,
    *,
    every_stage: bool = True,
    may_diverge: bool = False,
) -> list[Record]:
    layout = build_data.layout_of(
        config.family, len(streams), options.devices, options.runs_per_device
    )
    runs = {
        f"seed-{seed}": build_learner.run_of(config, stream, seed, layout.episode_devices)
        for seed, stream in streams.items()
    }
    hooks = not config.settings["task_free"]
    records = executor.finish(
        runs, layout, hooks=hooks, every_stage=every_stage, may_diverge=may_diverge
    )
    return list(records.values())


def sweep(
    config: Config, datasets: Sequence[Dataset], executor: Executor, options: Options
) -> dict[str, Any]:
    """Scores each candidate by its final validation score on the domains it trained on."""
    config, candidates = config.with_settings({"test_split": "val"}), config.candidates()
    streams = streams_of(config, datasets)
    count = len(candidates) * len(streams)
    layout = build_data.layout_of(config.family, count, options.devices, options.runs_per_device)
    runs = {
        f"sweep-{index}-seed-{seed}": build_learner.run_of(
            config.with_settings(values), stream, seed, layout.episode_devices
        )
        for index, values in enumerate(candidates)
        for seed, stream in streams.items()
    }
    hooks = not config.settings["task_free"]
    records = executor.finish(runs, layout, hooks=hooks, every_stage=False, may_diverge=True)
    scores = [
        np.nan if record.failure else record.scores[-1][runs[name].stream.trained.any(0)].mean()
        for name, record in records.items()
    ]
    table = np.reshape(scores, (len(candidates), len(streams)))
    if np.isnan(table.mean(1)).all():
        raise RunFailed("every swept setting diverged: sweep lower rates")
    score = next(iter(runs.values())).score
    sign = -1 if score and not score.higher_is_better else 1
    winner: Values = candidates[np.nanargmax(sign * table.mean(1))]
    name = "validation_score" if score else "validation_accuracy"
    return {"candidates": candidates, name: table.tolist(), "winner": winner}
