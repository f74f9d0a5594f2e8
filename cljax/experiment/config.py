"""Which settings a run has, and how their values are resolved. This module does not import JAX."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from cljax.checks import Count, InputError, Natural, Positive, Seed, Setting, require
from cljax.experiment.flags import DENSE, GENERAL, INITIALISED, OWN_DATA, TRAINING
from cljax.experiment.presets import (
    BENCHMARKS,
    BUDGETS,
    BUILT_IN,
    DRIFTING,
    ENCODED,
    ENCODED_METHODS,
    ENCODED_NETWORKS,
    ORDERED,
    OWN,
    OWN_NAME,
    SMOKE,
    Benchmark,
    Values,
)
from cljax.methods.registry import method_named
from cljax.plugins import Needs, is_reference

CODE = ("model", "optimizer", "loss", "score")
_OF_ENCODERS = ("pooling", "max_tokens", "encoder_dtype", "lora_rank")
_UNSET = ("auto", "natural")
_CLOSED_FORM_BATCH = 1000
_CLOSED_FORM_ORDERED = 100  # Each step's prediction needs a solve.


@dataclass(frozen=True, kw_only=True)
class Config:
    """An experiment, with every setting resolved. A list holds one value for each stage.

    Attributes:
        sources: The user's own data, in place of a named benchmark's.
        fitted: The settings that were chosen from those data.
        parent: Empty, unless it goes on from a finished "run". `continuation` fills in the rest.
    """

    method: str
    benchmark: str
    budget: str
    seeds: list[int]
    settings: Values
    sweep: dict[str, list[float]]
    sources: list[str] = field(default_factory=list)
    fitted: list[str] = field(default_factory=list)
    parent: dict[str, Any] = field(default_factory=dict)

    @property
    def preset(self) -> Benchmark:
        return OWN[self.family] if self.sources else BENCHMARKS[self.benchmark]

    @property
    def family(self) -> str:
        return method_named(self.method).family

    @property
    def needs(self) -> Needs:
        return method_named(self.method).needs

    @property
    def code(self) -> list[str]:
        """The user's own code that the run names."""
        named = (self.method, *(self.settings.get(name, "") for name in CODE))
        return [text for text in named if isinstance(text, str) and is_reference(text)]

    @property
    def ordered(self) -> bool:
        """Whether rows keep their order, and are scored by test-then-train."""
        return self.family == "stream" and self.general("order") == "given"

    def general(self, name: str) -> Any:
        """A general setting. It has its default if the method lacks it, or uses its name."""
        default, own = (
            (OWN_DATA | GENERAL[self.family])[name].default,
            method_named(self.method).settings,
        )
        return default if name in own else self.settings.get(name, default)

    def with_settings(self, values: Values) -> "Config":
        return replace(self, settings=self.settings | values)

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


def weakness(settings: dict[str, Any]) -> str:
    """Why a run's settings would understate its method, or else nothing."""
    if settings.get("mixing") == "union" and settings.get("epochs") == 1:
        return "gives its memory little weight in a single pass: try --mixing equal"
    return ""


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def settings_of(method: str, own_data: bool = False) -> dict[str, Setting]:
    entry = method_named(method)
    table = GENERAL[entry.family] | (OWN_DATA if own_data else {}) | entry.settings
    lacking = {"domains"} if own_data else set()
    lacking |= set() if "memory_size" in entry.settings else {"memory_per_class"}
    lacking |= set() if entry.needs.optimizer else set(TRAINING) - set(entry.settings)
    return {name: setting for name, setting in table.items() if name not in lacking}


def is_tunable(method: str, name: str) -> bool:
    """Whether a setting is a float that the learner takes, and so may be traced."""
    own = method_named(method).settings
    if name in own:
        return own[name].rule.kind is float
    return name in ("learning_rate", "average_decay", "momentum", "weight_decay", "clip")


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
        earlier: A stored run's settings, which then take the place of every preset. One that is
            newer than that run has the value under which runs behave as they did before it.
    """
    family = method_named(method).family
    require("budget", budget, BUDGETS)
    benchmark, preset = _benchmark(method, benchmark, sources)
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
    general = {n: v for n, v in given.items() if n not in method_named(method).settings}
    layers = (
        _presets(method, preset, budget, general) if earlier is None else completed(method, earlier)
    )
    values = {name: (layers | given).get(name, setting.default) for name, setting in table.items()}
    _check_stages(method, preset, values, table)
    stages = [preset.datasets.index(name) for name in dataset_names(preset, values)]
    for name, value in values.items():
        if isinstance(value, list) and name not in given and earlier is None:
            values[name] = [value[stage] for stage in stages]  # A preset's list follows its data.
    if method_named(method).needs.one_pass and "epochs" in values:
        if given.get("epochs", 1) != 1:
            raise InputError(f"{method} meets each example once, so it takes no more --epochs")
        values["epochs"] = 1
    if (
        "memory_size" in given
        and "memory_per_class" not in given
        and method_named(method).sized_by_class
    ):
        values["memory_per_class"] = 0
    if family == "stream":
        _settle_order(method, values, given)
        if earlier and "task_free" not in given and earlier.get("order") == values["order"]:
            values["task_free"] = earlier.get("task_free", False)
    _check_together(values, given, sources)
    chosen = {n: v for n, v in general.items() if v != layers.get(n, table[n].default)}
    _check_data(method, preset, values, chosen)
    swept = {name: list(options) for name, options in sweep.items()}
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


def completed(method: str, stored: Values) -> Values:
    """Stored settings, and those that are newer, at the values under which that run was made."""
    return method_named(method).before | stored


def dataset_names(preset: Benchmark, values: Values) -> list[str]:
    chosen = values.get("domains", "all")
    return list(preset.datasets) if chosen == "all" else [n.strip() for n in chosen.split(",")]


def _presets(method: str, preset: Benchmark, budget: str, given: Values) -> Values:
    entry = method_named(method)
    # Sums are the same in any batches, and fastest in large ones.
    suggested = {} if entry.needs.optimizer else {"batch_size": _CLOSED_FORM_BATCH}
    layers = preset.defaults | suggested | entry.suggested | preset.methods.get(method, {})
    last = (SMOKE[entry.family] if budget == "smoke" else {}) | preset.budgets.get(budget, {})
    last |= preset.method_budgets.get((method, budget), {})
    if given.get("encoder") and (entry.family, budget) == ("stream", "paper"):
        last = {}  # That recipe is for a network that trains from scratch.
    if given.get("network") == "resnet32" and budget != "smoke":
        last |= {"width": 16}
    chosen = layers | last | given
    if chosen.get("encoder"):
        rates = {n: v for n, v in entry.suggested.items() if n in ENCODED}
        own = preset.defaults if "encoder" in preset.defaults else {}
        layers |= {n: own.get(n, v) for n, v in ENCODED.items()} | rates
        layers |= ENCODED_METHODS.get(method, {})
        last |= {"network": ENCODED_NETWORKS[entry.family], "augment": False}
    if entry.family == "stream" and (chosen.get("order") == "given" or given.get("time_column")):
        layers |= ORDERED | ({} if entry.needs.optimizer else {"batch_size": _CLOSED_FORM_ORDERED})
        if layers.get("optimizer") == "adam" and not {"optimizer", "lora_rank"} & given.keys():
            layers |= DRIFTING
    # A user's setting may have the name of one of ours, and another meaning.
    is_text = {name: each.rule.kind is str for name, each in entry.settings.items()}
    found = (layers | last | entry.variant).items()
    return {n: v for n, v in found if is_text.get(n, isinstance(v, str)) == isinstance(v, str)}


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
        hint = ': mark an episodic one with @cljax.method("episodic")' * (":" in method)
        raise InputError(f"{method} is for {family} benchmarks ({fitting}), not {benchmark}{hint}")
    return benchmark, BENCHMARKS[benchmark]


def _check_together(values: Values, given: Values, sources: Sequence[str]) -> None:
    """Refuses a setting that another would make void."""
    if values.get("model") and (void := sorted({"network", "width", "dtype"} & set(given))):
        raise InputError(f"{flag(void[0])} is for the bundled networks, not for --model")
    if values.get("scenario", "whole") != "whole" and len(sources) > 1:
        raise InputError("--scenario cuts one source into stages, and --data names several")
    if "stages" in given and values.get("scenario") in ("whole", "angles"):
        raise InputError("--stages needs --scenario splits, rotations or permutations")
    if "test_share" in given and ("episodes" in values or values["order"] == "given"):
        raise InputError("--test-share is void for episodes, and for rows in their given order")
    if values.get("spare_classes") and values.get("regression"):
        raise InputError("a regression has no classes, so it takes no --spare-classes")


def _check_data(method: str, preset: Benchmark, values: Values, given: Values) -> None:
    """Refuses a choice about the data or the encoder that would have no effect."""
    values = {n: v for n, v in values.items() if n not in method_named(method).settings}
    given = {name: value for name, value in given.items() if value and value not in _UNSET}
    scenario = values.get("scenario", preset.scenario)
    for name in {"first_classes", "class_order"} & set(given):
        if scenario != "splits":
            raise InputError(f"{flag(name)} needs a split benchmark, or --scenario splits")
    if "stages" in given and scenario in ("whole", "angles"):
        raise InputError("--stages is for a benchmark of splits, rotations or permutations")
    if given.get("time_column") and values.get("order") != "given":
        raise InputError(
            "--time-column keeps rows in order, so it needs a stream with --order given"
        )
    if not values.get("encoder"):
        for name in (*_OF_ENCODERS, *["image_size"] * bool(preset.datasets)):
            if name in given:
                raise InputError(f"{flag(name)} needs --encoder" + " or --data" * ("size" in name))
    elif values.get("augment") or values.get("network", "mlp") not in DENSE:
        raise InputError("an encoder gives features, so --augment and networks for images are void")
    if "init" in given and (values["model"] or values["network"] not in INITIALISED):
        raise InputError(f"--init is for --network {' or '.join(INITIALISED)}")
    if "normalize" in given and values.get("encoder"):
        raise InputError("an encoder scales images in its own way, so --normalize is void")
    if "lora_alpha" in given and not values.get("lora_rank"):
        raise InputError("--lora-alpha needs --lora-rank")
    for name in {"model", "width", "dtype"} & set(given) if values.get("lora_rank") else ():
        raise InputError(f"with --lora-rank the encoder is the network, so {flag(name)} is void")


def _settle_order(method: str, values: Values, given: Values) -> None:
    if method_named(method).feed == "pooled":
        if values["order"] == "given":
            raise InputError(f"{method} shuffles, so it would learn an ordered stream's future")
        if given.get("order", "shuffled") != "shuffled":
            raise InputError(f"{method} shuffles all stages together, so it takes no other --order")
        values["order"] = "shuffled"
    for name, orders in (("overlap", ("blended",)), ("pieces", ("shuffled", "given"))):
        if name in given and values["order"] not in orders:
            raise InputError(f"{flag(name)} needs --order {' or '.join(orders)}")
    if (
        "blur" not in method_named(method).settings
        and values["blur"]
        and values["order"] in ("blended", "given")
    ):
        raise InputError(
            f"--blur deals examples among stages, so it takes no --order {values['order']}"
        )
    if values["order"] == "given":
        if given.get("online") is False:
            raise InputError("--order given is scored by test-then-train, so it needs --online")
        values["online"] = True
    if values["order"] == "blended" and "task_free" not in given:
        values["task_free"] = True  # A blended stream has no boundary to tell of.


def _check_stages(
    method: str, preset: Benchmark, values: Values, table: dict[str, Setting]
) -> None:
    for name in dataset_names(preset, values):
        require("data set of this benchmark", name, preset.datasets)
    for name, value in values.items():
        staged = is_tunable(method, name) or table[name].rule.staged
        if isinstance(value, list) and not staged:
            raise InputError(f"{flag(name)} cannot vary by stage: give one value")
