"""Which settings a run has, and how their values are resolved. This module does not import JAX."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from cljax.checks import InputError, Seed, Setting, require
from cljax.experiment.flags import EXECUTION, GENERAL, OWN_DATA
from cljax.experiment.presets import (
    BENCHMARKS,
    BUDGETS,
    BUILT_IN,
    OWN,
    OWN_NAME,
    SMOKE,
    Benchmark,
    Values,
)
from cljax.methods.registry import method_named


@dataclass(frozen=True, kw_only=True)
class Config:
    """An experiment, with every setting resolved. A list holds one value for each stage.

    Attributes:
        sources: The user's own data, in place of a named benchmark's.
    """

    method: str
    benchmark: str
    budget: str
    seeds: list[int]
    settings: Values
    sweep: dict[str, list[float]]
    sources: list[str] = field(default_factory=list)

    @property
    def preset(self) -> Benchmark:
        return OWN[self.family] if self.sources else BENCHMARKS[self.benchmark]

    @property
    def family(self) -> str:
        return method_named(self.method).family

    def with_settings(self, values: Values) -> "Config":
        return replace(self, settings=self.settings | values)

    def candidates(self) -> list[Values]:
        """Every combination of the swept values."""
        grid = itertools.product(*self.sweep.values())
        return [dict(zip(self.sweep, values, strict=True)) for values in grid]


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def settings_of(method: str, own_data: bool = False) -> dict[str, Setting]:
    entry = method_named(method)
    table = GENERAL[entry.family] | (OWN_DATA if own_data else {}) | entry.settings
    return {name: s for name, s in table.items() if not (own_data and name == "domains")}


def is_tunable(method: str, name: str) -> bool:
    """Whether a setting is a float that the learner takes, and so may be traced."""
    own = method_named(method).settings
    return name in ("learning_rate", "average_decay") or (
        name in own and own[name].rule.kind is float
    )


def resolve(
    method: str,
    benchmark: str | None = None,
    *,
    sources: Sequence[str] = (),
    budget: str = "cpu",
    seeds: Sequence[int] = (0,),
    given: Mapping[str, Any] | None = None,
    sweep: Mapping[str, Sequence[float]] | None = None,
) -> Config:
    """Checks a request, and fills in what it leaves open from the benchmark's presets."""
    family = method_named(method).family
    require("budget", budget, BUDGETS)
    benchmark, preset = _preset(method, benchmark, sources)
    for seed in seeds:
        Seed.__metadata__[0].check("a seed", seed)  # type: ignore[attr-defined]
    if len(set(seeds)) < len(seeds):
        raise InputError("--seeds names a seed twice, which would only repeat its run")

    table, given, sweep = settings_of(method, bool(sources)), dict(given or {}), dict(sweep or {})
    for name, value in (*given.items(), *sweep.items()):
        if name not in table and name in (*OWN_DATA, "domains"):
            raise InputError(f"{flag(name)} is {'not ' * bool(sources)}for runs with --data")
        require(f"setting of {method}", flag(name), map(flag, table))
        for item in value if isinstance(value, list) else [value]:
            table[name].rule.check(flag(name), item)
    for name in sweep:
        if not is_tunable(method, name):
            raise InputError(f"--sweep takes a method's float settings, and {flag(name)} is not")
        if name in given:
            raise InputError(f"{flag(name)} is both set and swept: drop one")
    layers = preset.defaults | method_named(method).suggested | preset.methods.get(method, {})
    layers |= (SMOKE[family] if budget == "smoke" else {}) | preset.budgets.get(budget, {})
    layers |= method_named(method).variant
    values = {name: (layers | given).get(name, setting.default) for name, setting in table.items()}
    _check_stages(method, preset, values)
    stages = [preset.datasets.index(name) for name in dataset_names(preset, values)]
    for name, value in values.items():
        if isinstance(value, list) and name not in given:  # A preset's list follows the data sets.
            values[name] = [value[stage] for stage in stages]
    if family == "stream":
        _settle_order(method, values, given)
    _check_together(values, given, sources)
    swept = {name: list(options) for name, options in sweep.items()}
    return Config(
        method=method,
        benchmark=benchmark,
        budget=budget,
        seeds=list(seeds),
        settings=values,
        sweep=swept,
        sources=list(sources),
    )


def changed_settings(method: str, stored: Values, wanted: Values) -> list[str]:
    """How stored settings differ. One that is newer than the store had its default there."""
    return [
        f"{flag(name)} was {old}, not {wanted[name]}"
        for name, setting in settings_of(method, "scenario" in wanted).items()
        if name not in EXECUTION and (old := stored.get(name, setting.default)) != wanted[name]
    ]


def dataset_names(preset: Benchmark, values: Values) -> list[str]:
    chosen = values.get("domains", "all")
    return list(preset.datasets) if chosen == "all" else [n.strip() for n in chosen.split(",")]


def _preset(method: str, benchmark: str | None, sources: Sequence[str]) -> tuple[str, Benchmark]:
    family = method_named(method).family
    if sources:
        if benchmark not in (None, OWN_NAME):
            raise InputError("give either --benchmark or --data, not both")
        return OWN_NAME, OWN[family]
    benchmark = benchmark or BUILT_IN[family]
    require("benchmark", benchmark, BENCHMARKS)
    if BENCHMARKS[benchmark].family != family:
        fitting = ", ".join(name for name, b in BENCHMARKS.items() if b.family == family)
        hint = ': mark an episodic one with @cljax.method("episodic")' * (":" in method)
        raise InputError(f"{method} is for {family} benchmarks ({fitting}), not {benchmark}{hint}")
    return benchmark, BENCHMARKS[benchmark]


def _check_together(values: Values, given: Values, sources: Sequence[str]) -> None:
    """Refuses a setting that another would make void."""
    if values["model"] and (void := sorted({"network", "width", "dtype"} & set(given))):
        raise InputError(f"{flag(void[0])} is for the bundled networks, not for --model")
    if values.get("scenario", "whole") != "whole" and len(sources) > 1:
        raise InputError("--scenario cuts one source into stages, and --data names several")
    if "stages" in given and values.get("scenario") in ("whole", "angles"):
        raise InputError("--stages needs --scenario splits, rotations or permutations")
    if values.get("spare_classes") and values.get("regression"):
        raise InputError("a regression has no classes, so it takes no --spare-classes")


def _settle_order(method: str, values: Values, given: Values) -> None:
    if method_named(method).feed == "pooled":
        if given.get("order", "shuffled") != "shuffled":
            raise InputError(f"{method} shuffles all stages together, so it takes no other --order")
        values["order"] = "shuffled"
    for name, order in (("overlap", "blended"), ("pieces", "shuffled")):
        if name in given and values["order"] != order:
            raise InputError(f"{flag(name)} needs --order {order}")
    if values["order"] == "blended" and "task_free" not in given:
        values["task_free"] = True  # A blended stream has no boundary to tell of.


def _check_stages(method: str, preset: Benchmark, values: Values) -> None:
    for name in dataset_names(preset, values):
        require("data set of this benchmark", name, preset.datasets)
    for name, value in values.items():
        staged = is_tunable(method, name) or name in ("inner_steps", "test_steps")
        if isinstance(value, list) and not staged:
            raise InputError(f"{flag(name)} cannot vary by stage: give one value")
