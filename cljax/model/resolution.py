"""From the settings that were given to the value of every one. This does not import JAX."""

from collections.abc import Mapping, Sequence

from cljax.checks import InputError, Kind, Setting, require
from cljax.methods.registry import method_named
from cljax.model.defaults import Benchmark, Values, presets
from cljax.model.settings import DENSE, INITIALISED, OWN_DATA, flag, named, settings_of
from cljax.plugins import is_reference

_UNSET = ("auto", "natural")
_OF_NETWORKS = {"network", "width", "dtype"}


def resolved(
    method: str,
    preset: Benchmark,
    given: Values,
    *,
    budget: str = "cpu",
    sweep: Mapping[str, Sequence[float]] | None = None,
    earlier: Values | None = None,
) -> Values:
    """Checks the settings that were given, and fills in the rest. None is left to the data.

    Args:
        earlier: A stored model's settings, which then take the place of every preset.
    """
    entry, table = method_named(method), settings_of(method, not preset.datasets)
    _check_each(method, table, given, sweep or {})
    general = {name: value for name, value in given.items() if name not in entry.settings}
    layers = presets(method, preset, budget, general) if earlier is None else earlier
    values = {name: (layers | given).get(name, setting.default) for name, setting in table.items()}
    _check_stages(preset, values, table)
    stages = [preset.datasets.index(name) for name in dataset_names(preset, values)]
    for name, value in values.items():
        if isinstance(value, list) and name not in given and earlier is None:
            values[name] = [value[stage] for stage in stages]  # A preset's list follows its data.
    if entry.needs.one_pass and "epochs" in values:
        if given.get("epochs", 1) != 1:
            raise InputError(f"{method} meets each example once, so it takes no more --epochs")
        values["epochs"] = 1
    if "memory_size" in given and "memory_per_class" not in given and entry.sized_by_class:
        values["memory_per_class"] = 0
    if entry.family == "stream":
        _settle_order(method, values, given)
        if earlier and "task_free" not in given and earlier.get("order") == values["order"]:
            values["task_free"] = earlier.get("task_free", False)
        if values["task_free"] and not (earlier or {}).get("task_free"):
            _check_task_free(method, given)
    if _mixes(method) and "mixing" not in layers | given:
        values["mixing"] = values["epochs"] and mixing_for(values["epochs"])
    if earlier is None and values.get("keep_tests") is False and "queue_size" in values:
        values["queue_size"] = 0  # A checkpoint would hold the examples that wait in it.
    _check_together(values, given)
    chosen = {n: v for n, v in general.items() if v != layers.get(n, table[n].default)}
    _check_data(method, preset, values, chosen)
    return values


def mixing_for(epochs: int) -> str:
    """How `icarl`, `bic` and `wa` weight their memory. By its share, one pass barely replays it."""
    return "equal" if epochs == 1 else "union"


def dataset_names(preset: Benchmark, values: Values) -> list[str]:
    chosen = values.get("domains", "all")
    return list(preset.datasets) if chosen == "all" else [n.strip() for n in chosen.split(",")]


def _mixes(method: str) -> bool:
    entry = method_named(method)
    return entry.needs.quotas and "mixing" in entry.settings and not is_reference(method)


def _check_each(
    method: str, table: dict[str, Setting], given: Values, sweep: Mapping[str, Sequence[float]]
) -> None:
    for name, value in (*given.items(), *sweep.items()):
        if name not in table and name in OWN_DATA:
            raise InputError(f"{flag(name)} is for runs with --data")
        if name not in table and name == "domains":
            raise InputError("--domains is not for runs with --data")
        require(f"setting of {method}", flag(name), map(flag, table))
        for item in value if isinstance(value, list) else [value]:
            table[name].rule.check(flag(name), item)
    for name in sweep:
        if not table[name].is_(Kind.TRACED):
            raise InputError(f"--sweep takes a method's float settings, and {flag(name)} is not")
        if name in given:
            raise InputError(f"{flag(name)} is both set and swept: drop one")


def _check_task_free(method: str, given: Values) -> None:
    """Without its hooks, such a method is plain SGD or replay under another name."""
    if method_named(method).needs.boundaries and not is_reference(method):
        remedy = "drop --task-free" if "task_free" in given else "give --no-task-free"
        raise InputError(
            f"{method} acts where stages end, so with no boundaries it would not be {method}: "
            f"{remedy}, or choose a method that needs none, such as er"
        )


def _check_together(values: Values, given: Values) -> None:
    """Refuses a setting that another would make void."""
    if values.get("model") and (void := sorted(_OF_NETWORKS & set(given))):
        raise InputError(f"{flag(void[0])} is for the bundled networks, not for --model")
    if "stages" in given and values.get("scenario") in ("whole", "angles"):
        raise InputError("--stages needs --scenario splits, rotations or permutations")
    if values.get("measure_plasticity") and values["task_free"]:
        raise InputError("--measure-plasticity reports at each stage's end: drop it or --task-free")
    if "test_share" in given and ("episodes" in values or values["order"] == "given"):
        raise InputError("--test-share is void for episodes, and for rows in their given order")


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
        for name in named(Kind.ENCODES, preset.family):
            if name in given:
                raise InputError(f"{flag(name)} needs --encoder")
        if preset.datasets and "image_size" in given:
            raise InputError("--image-size needs --encoder or --data")
    elif values.get("augment") or values.get("network", "mlp") not in DENSE:
        raise InputError("an encoder gives features, so --augment and networks for images are void")
    if "init" in given and (values["model"] or values["network"] not in INITIALISED):
        raise InputError(f"--init is for --network {' or '.join(INITIALISED)}")
    if "normalize" in given and values.get("encoder"):
        raise InputError("an encoder scales images in its own way, so --normalize is void")
    if "lora_alpha" in given and not values.get("lora_rank"):
        raise InputError("--lora-alpha needs --lora-rank")
    if values.get("lora_rank") and (void := sorted(_OF_NETWORKS & set(given))):
        raise InputError(f"with --lora-rank the encoder is the network, so {flag(void[0])} is void")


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


def _check_stages(preset: Benchmark, values: Values, table: dict[str, Setting]) -> None:
    for name in dataset_names(preset, values):
        require("data set of this benchmark", name, preset.datasets)
    for name, value in values.items():
        if isinstance(value, list) and not table[name].is_(Kind.TRACED | Kind.STAGED):
            raise InputError(f"{flag(name)} cannot vary by stage: give one value")
