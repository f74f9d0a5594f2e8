"""One entry of a table. This module does not import JAX."""

import math
from dataclasses import dataclass, replace
from typing import Any

from cljax.experiment.config import Config, resolve

TUNING_SEED = 100


@dataclass(frozen=True)
class Job:
    """A method and its settings, over some seeds.

    Attributes:
        seconds: A rough guess at one run's time, at the cpu budget on a small CPU.
        grid: Settings, and the values to choose among on validation data.
        tuned_as: The job whose choice this one takes instead.
        tuning_seeds: How many seeds, counting up from `TUNING_SEED`, score each candidate.
    """

    method: str
    benchmark: str
    seeds: int
    seconds: float
    given: tuple[tuple[str, Any], ...] = ()
    grid: tuple[tuple[str, tuple[float, ...]], ...] = ()
    tuned_as: "Job | None" = None
    tuning_seeds: int = 1

    def config(self, budget: str) -> Config:
        given, seeds = dict(self.given), range(self.seeds)
        return resolve(self.method, self.benchmark, budget=budget, seeds=seeds, given=given)

    def tuning(self, budget: str) -> Config | None:
        """The sweep, if any. Episodes use two short stages, or the published settings."""
        config = self.config(budget)
        values, episodic = config.settings, config.family == "episodic"
        if not self.grid or (episodic and budget == "paper"):
            return None
        if episodic:
            episodes = min(values["episodes"], 400)
            short = {"domains": "omniglot,cifar_fs", "episodes": episodes}
            config = config.with_settings(short | {"test_episodes": values["test_episodes"] // 2})
        sweep = {name: list(options) for name, options in self.grid}
        seeds = [TUNING_SEED + index for index in range(self.tuning_seeds)]
        return replace(config, seeds=seeds, sweep=sweep)

    @property
    def name(self) -> str:
        """Names what differs from the preset, so that tables share their runs."""
        preset = resolve(self.method, self.benchmark).settings
        words = [f"{name}={value}" for name, value in self.given if value != preset[name]]
        tuned = bool(self.grid or self.tuned_as)
        return ",".join([self.benchmark, self.method, *words, *["tuned"] * tuned]).replace("/", "_")

    @property
    def tuning_seconds(self) -> float:
        runs = math.prod(len(options) for _, options in self.grid) if self.grid else 0
        shortened = 1 if self.config("cpu").family == "stream" else 5
        return runs * self.tuning_seeds * self.seconds / shortened
