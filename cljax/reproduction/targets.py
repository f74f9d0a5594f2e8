"""The runs behind each table and figure. This module does not import JAX."""

from dataclasses import dataclass
from typing import Any

from cljax.experiment.settings import Config, resolve
from cljax.reproduction import published

TUNING_SEED = 100
_RATES = (0.025, 0.05, 0.1, 0.2, 0.4, 0.8)
_UNPUBLISHED = ("quantile", "er-ace", "cls-er")
_SECONDS = {"rotated-mnist-20": 10.0, "permuted-mnist": 10.0, "split-mnist": 1.5}


@dataclass(frozen=True)
class Job:
    """One entry of a table: a method and its settings, over some seeds.

    Attributes:
        rates: Learning rates to choose among on validation images, with `TUNING_SEED`.
    """

    method: str
    benchmark: str
    seeds: int
    given: tuple[tuple[str, Any], ...] = ()
    rates: tuple[float, ...] = ()

    def config(self, budget: str) -> Config:
        sweep = {"learning_rate": list(self.rates)} if self.rates else {}
        given, seeds = dict(self.given), range(self.seeds)
        return resolve(
            self.method, self.benchmark, budget=budget, seeds=seeds, given=given, sweep=sweep
        )

    @property
    def name(self) -> str:
        """Names what differs from the preset, so that tables share their runs."""
        preset = resolve(self.method, self.benchmark).settings
        words = [f"{name}={value}" for name, value in self.given if value != preset[name]]
        return ",".join([self.benchmark, self.method, *words, *["tuned"] * bool(self.rates)])

    @property
    def seconds_a_run(self) -> float:
        """A rough guess, for two CPU cores."""
        return _SECONDS.get(self.benchmark, 2.5) * (2 if self.method in ("gss", "hal") else 1)


@dataclass(frozen=True)
class Target:
    summary: str
    jobs: dict[Any, Job]


def _paper(method: str, seeds: int, rates: tuple[float, ...] = (), **given: Any) -> Job:
    return Job(method, "rotated-mnist", seeds, tuple(given.items()), rates)


def _standard(method: str, benchmark: str) -> Job:
    rates = (0.01, 0.03, 0.1) if benchmark == "split-mnist" else (0.05, 0.1, 0.2, 0.4)
    return Job(method, benchmark, 3, rates=rates if method in ("joint", *_UNPUBLISHED) else ())


TARGETS = {
    "quantile-table-1": Target(
        "seven methods by four held-out angles",
        {
            (method, angle): _paper(method, 10, held_out=str(angle))
            for method, angles in published.TABLE_1.items()
            for angle in angles
        },
    ),
    "quantile-table-2": Target(
        "six values of alpha",
        {alpha: _paper("quantile", 10, alpha=alpha) for alpha in published.TABLE_2},
    ),
    "quantile-figure-1": Target(
        "memorisation and generalisation against memory size",
        {
            (size, draws): _paper("quantile", 5, memory_size=size, risk_batches=draws)
            for size in (200, 1000, 5000, 10_000, 20_000)
            for draws in ((3, 6, 12) if size == 20_000 else (3,))
        },
    ),
    "quantile-fair": Target(
        "Table 1 at 150 degrees with tuned rates and stage boundaries, shuffled and sequential",
        {
            (order, method): _paper(method, 5, _RATES, order=order, **pieces)
            for order, pieces in (("shuffled", {"pieces": 6}), ("sequential", {}))
            for method in published.TABLE_1
        },
    ),
    "quantile-theory": Target("Theorem 1 and Proposition 1 against a convex simulation", {}),
    "standard-mnist": Target(
        "three standard benchmarks at memory 500, against the DER paper",
        {
            (benchmark, method): _standard(method, benchmark)
            for benchmark in published.STANDARD_BENCHMARKS
            for method in (*published.STANDARD, *_UNPUBLISHED)
        },
    ),
}
