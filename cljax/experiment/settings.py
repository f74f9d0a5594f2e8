"""Which settings a run has, and how their values are resolved. This module does not import JAX."""

import difflib
import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from cljax import checks
from cljax.checks import Count, Fraction, InputError, Natural, Positive, Rule, Seed, Setting, one_of
from cljax.experiment.presets import BENCHMARKS, BUDGETS, BUILT_IN, SMOKE, Benchmark, Values
from cljax.methods.registry import METHODS


def _setting(annotation: Any, default: Any, text: str) -> Setting:
    return Setting(checks.rule_of(annotation) or annotation, default, text)


_TEXT = Rule(str, "text", lambda _: True)
_RATE = "The optimiser's step size."
_WIDTH = "The network's hidden units, or its first layer's channels."
_SHARED = {
    "dtype": _setting(one_of("float32", "bfloat16"), "float32", "What the network computes in."),
    "task_free": _setting(bool, False, "Do not tell the method where stages begin and end."),
    "test_split": _setting(one_of("test", "val"), "test", "The split to report accuracy on."),
}
GENERAL = {
    "stream": {
        "network": _setting(one_of("mlp", "conv4", "resnet18"), "mlp", "The network."),
        "width": _setting(Count, 100, _WIDTH),
        "optimizer": _setting(one_of("sgd", "adam"), "sgd", "The optimiser."),
        "learning_rate": _setting(Positive, 0.1, _RATE),
        "batch_size": _setting(Count, 128, "The stream's examples in a step."),
        "epochs": _setting(Count, 1, "The passes over each stage."),
        "order": _setting(
            one_of("sequential", "shuffled", "blended"),
            "sequential",
            "Domains in turn, all mixed, or each fading into the next.",
        ),
        "pieces": _setting(Count, 1, "The equal stages that a shuffled stream is cut into."),
        "overlap": _setting(Fraction, 0.5, "The share of a blended domain that is mixed."),
        "held_out": _setting(_TEXT, "none", "The name or angle of a domain not to train on."),
        "task_incremental": _setting(bool, False, "Test among a domain's own classes only."),
        "augment": _setting(bool, False, "Crop and flip training images."),
        "examples": _setting(Natural, 0, "Use at most this many of each split; 0 means all."),
        **_SHARED,
    },
    "episodic": {
        "network": _setting(one_of("conv4", "mlp", "resnet18"), "conv4", "The network."),
        "width": _setting(Count, 32, _WIDTH),
        "optimizer": _setting(one_of("sgd", "adam"), "adam", "The optimiser."),
        "learning_rate": _setting(Positive, 3e-3, _RATE),
        "domains": _setting(_TEXT, "all", "The data sets in order, as a,b,a."),
        "episodes": _setting(Count, 1000, "The training episodes in a stage."),
        "meta_batch": _setting(Count, 4, "The episodes in a step."),
        "ways": _setting(Count, 5, "The classes in an episode."),
        "shots": _setting(Count, 5, "The support examples of each class."),
        "queries": _setting(Count, 5, "The queries of each class in training."),
        "test_episodes": _setting(Count, 100, "The test episodes of each domain."),
        "test_queries": _setting(Count, 15, "The queries of each class in testing."),
        **_SHARED,
    },
}
EXECUTION = ("chunk_size", "remat", "vectorize")
"""Settings that change how a result is computed but only its rounding. A resumed run may differ."""


@dataclass(frozen=True, kw_only=True)
class Config:
    """An experiment, with every setting resolved. A list holds one value for each stage."""

    method: str
    benchmark: str
    budget: str
    seeds: list[int]
    settings: Values
    sweep: dict[str, list[float]]

    @property
    def family(self) -> str:
        return METHODS[self.method].family

    def with_settings(self, values: Values) -> "Config":
        return replace(self, settings=self.settings | values)

    def candidates(self) -> list[Values]:
        """Every combination of the swept values."""
        grid = itertools.product(*self.sweep.values())
        return [dict(zip(self.sweep, values, strict=True)) for values in grid]


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def settings_of(method: str) -> dict[str, Setting]:
    return GENERAL[METHODS[method].family] | METHODS[method].settings


def is_tunable(method: str, name: str) -> bool:
    """Whether a setting is a float that the learner takes, and so may be traced."""
    own = METHODS[method].settings
    return name == "learning_rate" or (name in own and own[name].rule.kind is float)


def resolve(
    method: str,
    benchmark: str | None = None,
    *,
    budget: str = "cpu",
    seeds: Sequence[int] = (0,),
    given: Mapping[str, Any] | None = None,
    sweep: Mapping[str, Sequence[float]] | None = None,
) -> Config:
    """Checks a request, and fills in what it leaves open from the benchmark's presets."""
    require("method", method, METHODS)
    family = METHODS[method].family
    benchmark = benchmark or BUILT_IN[family]
    require("benchmark", benchmark, BENCHMARKS)
    require("budget", budget, BUDGETS)
    preset = BENCHMARKS[benchmark]
    if preset.family != family:
        fitting = ", ".join(name for name, b in BENCHMARKS.items() if b.family == family)
        raise InputError(f"{method} is for {family} benchmarks ({fitting}), not {benchmark}")
    for seed in seeds:
        _setting(Seed, 0, "").rule.check("a seed", seed)
    if len(set(seeds)) < len(seeds):
        raise InputError("--seeds names a seed twice, which would only repeat its run")

    table, given, sweep = settings_of(method), dict(given or {}), dict(sweep or {})
    for name, value in (*given.items(), *sweep.items()):
        require(f"setting of {method}", flag(name), map(flag, table))
        for item in value if isinstance(value, list) else [value]:
            table[name].rule.check(flag(name), item)
    for name in sweep:
        if not is_tunable(method, name):
            raise InputError(f"--sweep takes a method's float settings, and {flag(name)} is not")
        if name in given:
            raise InputError(f"{flag(name)} is both set and swept: drop one")
    layers = preset.defaults | preset.methods.get(method, {})
    layers |= (SMOKE[family] if budget == "smoke" else {}) | preset.budgets.get(budget, {})
    layers |= METHODS[method].variant
    values = {name: (layers | given).get(name, setting.default) for name, setting in table.items()}
    _check_stages(method, preset, values)
    stages = [preset.datasets.index(name) for name in dataset_names(preset, values)]
    for name, value in values.items():
        if isinstance(value, list) and name not in given:  # A preset's list follows the data sets.
            values[name] = [value[stage] for stage in stages]
    if family == "stream":
        _settle_order(method, values, given)
    swept = {name: list(options) for name, options in sweep.items()}
    return Config(
        method=method,
        benchmark=benchmark,
        budget=budget,
        seeds=list(seeds),
        settings=values,
        sweep=swept,
    )


def changed_settings(method: str, stored: Values, wanted: Values) -> list[str]:
    """How stored settings differ. One that is newer than the store had its default there."""
    return [
        f"{flag(name)} was {old}, not {wanted[name]}"
        for name, setting in settings_of(method).items()
        if name not in EXECUTION and (old := stored.get(name, setting.default)) != wanted[name]
    ]


def dataset_names(preset: Benchmark, values: Values) -> list[str]:
    chosen = values.get("domains", "all")
    return list(preset.datasets) if chosen == "all" else [n.strip() for n in chosen.split(",")]


def require(kind: str, name: str, known: Iterable[str]) -> None:
    known = list(known)
    if name not in known:
        close = difflib.get_close_matches(name, known, 1, 0.75)
        listed = f"there are {', '.join(known)}" if len(known) <= 20 else "see --help"
        hint = f"did you mean {close[0]}?" if close else listed
        raise InputError(f"{name!r} is not a {kind}: {hint}")


def _settle_order(method: str, values: Values, given: Values) -> None:
    if METHODS[method].feed == "pooled":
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
