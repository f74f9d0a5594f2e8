"""One entry of a table. This module does not import JAX."""

import math
from dataclasses import dataclass, replace
from typing import Any

from cljax.experiment.config import Config, resolve

TUNING_SEED = 100
_TUNING_EPISODES = {"four-domains-features": 1600}


@dataclass(frozen=True)
class Job:
    """A method and its settings, over some seeds.

    Attributes:
        seconds: A rough guess at one run's time, at the cpu budget on a small CPU.
        grid: Settings, and the values to choose among on validation data.
        tuned_as: The job whose choice this one takes instead.
        tuning_seeds: How many seeds, counting up from `TUNING_SEED`, score each candidate.
        budget: One that takes the place of the command's, unless that is "smoke".
        published: Settings that keep their published values, whatever the preset has.
        oracle: Also store what mixing its components by the query labels would score.
    """

    method: str
    benchmark: str
    seeds: int
    seconds: float
    given: tuple[tuple[str, Any], ...] = ()
    grid: tuple[tuple[str, tuple[float, ...]], ...] = ()
    tuned_as: "Job | None" = None
    tuning_seeds: int = 1
    budget: str = ""
    published: tuple[tuple[str, Any], ...] = ()
    oracle: bool = False

    def config(self, budget: str, **more: Any) -> Config:
        budget = budget if budget == "smoke" else self.budget or budget
        given, seeds = dict(self.published + self.given) | more, range(self.seeds)
        return resolve(self.method, self.benchmark, budget=budget, seeds=seeds, given=given)

    def tuning(self, budget: str) -> Config | None:
        """The sweep, if any. Episodes use two short stages, or the published settings."""
        config = self.config(budget)
        values, episodic = config.settings, config.family == "episodic"
        if not self.grid or (episodic and config.budget == "paper"):
            return None
        if episodic:
            short = {
                "episodes": min(values["episodes"], _TUNING_EPISODES.get(self.benchmark, 400)),
                "test_episodes": values["test_episodes"] // 2,
            }
            config = self.config(budget, domains="omniglot,cifar_fs", **short)
        sweep = {name: list(options) for name, options in self.grid}
        seeds = [TUNING_SEED + index for index in range(self.tuning_seeds)]
        return replace(config, seeds=seeds, sweep=sweep)

    @property
    def name(self) -> str:
        """Names what differs from the preset, so that tables share their runs."""
        preset = resolve(self.method, self.benchmark).settings
        words = [f"{name}={value}" for name, value in self.given if value != preset[name]]
        words += [f"budget={self.budget}"] if self.budget else []
        tuned = bool(self.grid or self.tuned_as)
        return ",".join([self.benchmark, self.method, *words, *["tuned"] * tuned]).replace("/", "_")

    @property
    def tuning_seconds(self) -> float:
        runs = math.prod(len(options) for _, options in self.grid) if self.grid else 0
        shortened = 1 if self.config("cpu").family == "stream" else 5
        return runs * self.tuning_seeds * self.seconds / shortened
