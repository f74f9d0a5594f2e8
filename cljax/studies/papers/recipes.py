"""How to run one entry of a paper's table. This module does not import JAX."""

import functools
import math
from dataclasses import dataclass, field, replace
from typing import Any

from cljax.experiment.config import Config, resolve

TUNING_SEED = 100
_TUNING_EPISODES = {"four-domains-features": 1600, "omniglot-meta-continual": 200}
_TUNING_STAGES = {"plasticity-mnist": 60}


@dataclass(frozen=True)
class Recipe:
    """A method and its settings, over some seeds.

    Attributes:
        seconds: A rough guess at one run's time, at the cpu budget on a small CPU.
        grid: Settings, and the values to choose among on validation data.
        tuned_as: The recipe whose choice this one takes instead.
        tuning_seeds: How many seeds, counting up from `TUNING_SEED`, score each candidate.
        budget: One that takes the place of the command's, unless that is "smoke".
        tuning_domains: The data sets on which an episodic method's candidates are scored.
        oracle: Also store what mixing its components by the query labels would score.
        calibration: Also store its calibration with and without `cljax.sharpened`.
        ways: Also store its accuracy on test episodes of so many classes.
    """

    method: str
    benchmark: str
    seeds: int
    seconds: float
    given: dict[str, Any] = field(default_factory=dict)
    grid: dict[str, tuple[float, ...]] = field(default_factory=dict)
    tuned_as: "Recipe | None" = None
    tuning_seeds: int = 1
    budget: str = ""
    tuning_domains: str = "omniglot,cifar_fs"
    oracle: bool = False
    calibration: bool = False
    ways: tuple[int, ...] = ()

    def config(self, budget: str, **more: Any) -> Config:
        budget = budget if budget == "smoke" else self.budget or budget
        given = self.given | more
        seeds = range(self.seeds)
        return resolve(self.method, self.benchmark, budget=budget, seeds=seeds, given=given)

    def tuning(self, budget: str) -> Config | None:
        """The sweep, if any. Long runs are shortened, and the paper's episodes have none."""
        config = self.config(budget)
        episodic = config.family == "episodic"
        if not self.grid or (episodic and config.budget == "paper"):
            return None
        if episodic:
            episodes = min(config.settings["episodes"], _TUNING_EPISODES.get(self.benchmark, 400))
            short = {"episodes": episodes, "test_episodes": config.settings["test_episodes"] // 2}
            config = self.config(budget, domains=self.tuning_domains, **short)
        elif self.benchmark in _TUNING_STAGES and config.budget != "smoke":
            config = self.config(budget, stages=_TUNING_STAGES[self.benchmark])
        sweep = {name: list(options) for name, options in self.grid.items()}
        seeds = [TUNING_SEED + index for index in range(self.tuning_seeds)]
        return replace(config, seeds=seeds, sweep=sweep)

    @functools.cached_property
    def name(self) -> str:
        """Names what differs from the preset, so that tables share their runs."""
        preset = resolve(self.method, self.benchmark).settings
        words = [f"{name}={value}" for name, value in self.given.items() if value != preset[name]]
        if self.budget:
            words.append(f"budget={self.budget}")
        if self.grid or self.tuned_as:
            words.append("tuned")
        return ",".join([self.benchmark, self.method, *words]).replace("/", "_")

    @property
    def tuning_seconds(self) -> float:
        runs = math.prod(map(len, self.grid.values())) if self.grid else 0
        is_whole = self.config("cpu").family == "stream" and self.benchmark not in _TUNING_STAGES
        shortened = 1 if is_whole else 5
        return runs * self.tuning_seeds * self.seconds / shortened
