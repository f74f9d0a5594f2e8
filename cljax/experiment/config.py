"""An experiment: a model's `Spec`, its data and its seeds. This module does not import JAX."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from cljax.checks import Count, InputError, Natural, Positive, Seed, require
from cljax.experiment.presets import BENCHMARKS, BUDGETS, BUILT_IN, OWN_NAME
from cljax.methods.registry import method_named
from cljax.model.defaults import OWN, Benchmark, Values
from cljax.model.resolution import resolved
from cljax.model.spec import Spec


@dataclass(frozen=True, kw_only=True)
class Config(Spec):
    """An experiment, with every setting resolved. A list holds one value for each stage.

    Attributes:
        sources: The user's own data, in place of a named benchmark's.
        parent: Empty, unless it goes on from a model, whose path is its "run".
        begun: What `migrations.request` says of a run that an earlier release began.
    """

    benchmark: str
    budget: str
    seeds: list[int]
    sweep: dict[str, list[float]]
    sources: list[str] = field(default_factory=list)
    parent: dict[str, Any] = field(default_factory=dict)
    begun: dict[str, Any] = field(default_factory=dict)

    @property
    def preset(self) -> Benchmark:
        return OWN[self.family] if self.sources else BENCHMARKS[self.benchmark]

    @property
    def swept(self) -> Sequence[str]:
        return list(self.sweep)

    def candidates(self) -> list[Values]:
        """Every combination of the swept values."""
        grid = itertools.product(*self.sweep.values())
        return [dict(zip(self.sweep, values, strict=True)) for values in grid]


@dataclass(frozen=True, kw_only=True)
class Options:
    """Where and how an experiment runs. None of it changes the results beyond rounding."""

    data_dir: str | None = None
    out: str | None = None
    resume: bool = False
    checkpoint_seconds: Positive = 60.0
    tensorboard: bool = False
    callback: str | None = None
    devices: Natural = 0
    runs_per_device: Natural = 0
    distributed: bool = False
    coordinator: str | None = None
    processes: Count = 1
    process_id: Natural = 0


def resolve(
    method: str,
    benchmark: str | None = None,
    *,
    sources: Sequence[str] = (),
    budget: str = "cpu",
    seeds: Sequence[int] = (0,),
    given: Mapping[str, Any] | None = None,
    sweep: Mapping[str, Sequence[float]] | None = None,
    earlier: Values | None = None,
    parent: Mapping[str, Any] | None = None,
) -> Config:
    """Checks a request, and fills in what it leaves open.

    Args:
        earlier: A stored run's settings, which then take the place of every preset.
    """
    require("budget", budget, BUDGETS)
    benchmark, preset = _benchmark(method, benchmark, sources)
    for seed in seeds:
        Seed.__metadata__[0].check("a seed", seed)  # type: ignore[attr-defined]
    if len(set(seeds)) < len(seeds):
        raise InputError("--seeds names a seed twice, which would only repeat its run")
    swept = {name: list(options) for name, options in (sweep or {}).items()}
    values = resolved(
        method, preset, dict(given or {}), budget=budget, sweep=swept, earlier=earlier
    )
    if values.get("scenario", "whole") != "whole" and len(sources) > 1:
        raise InputError("--scenario cuts one source into stages, and --data names several")
    return Config(
        method=method,
        benchmark=benchmark,
        budget=budget,
        seeds=list(seeds),
        settings=values,
        sweep=swept,
        sources=list(sources),
        parent=dict(parent or {}),
    )


def _benchmark(method: str, benchmark: str | None, sources: Sequence[str]) -> tuple[str, Benchmark]:
    family = method_named(method).family
    if sources:
        if benchmark not in (None, OWN_NAME):
            raise InputError("give either --benchmark or --data, not both")
        return OWN_NAME, OWN[family]
    benchmark = benchmark or BUILT_IN[family]
    require("benchmark", benchmark, BENCHMARKS)
    if BENCHMARKS[benchmark].family != family:
        fitting = ", ".join(name for name, b in BENCHMARKS.items() if b.family == family)
        hint = ': mark an episodic one with @cljax.method("episodic")' if ":" in method else ""
        raise InputError(f"{method} is for {family} benchmarks ({fitting}), not {benchmark}{hint}")
    return benchmark, BENCHMARKS[benchmark]
