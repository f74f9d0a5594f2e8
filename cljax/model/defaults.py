"""The values that settings have unless they are given. This module does not import JAX."""

from dataclasses import dataclass, field
from typing import Any, Literal

from cljax.methods.registry import method_named

Values = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Benchmark:
    """Data, a scenario, and settings. A setting that the chosen method lacks is passed over.

    Attributes:
        scenario: How a stream's domains are made: "angles" (0 to 150 degrees), or `count`
            "rotations", "permutations" or "splits". An episodic domain is a whole data set.
        defaults, methods, budgets: Settings, each overriding the one before.
        method_budgets: Settings for one method at one budget, which override all those.
    """

    family: Literal["stream", "episodic"]
    summary: str
    datasets: tuple[str, ...]
    scenario: Literal["whole", "angles", "rotations", "permutations", "splits"] = "whole"
    count: int = 1
    defaults: Values = field(default_factory=dict)
    methods: dict[str, Values] = field(default_factory=dict)
    budgets: dict[str, Values] = field(default_factory=dict)
    method_budgets: dict[tuple[str, str], Values] = field(default_factory=dict)


SMOKE: dict[str, Values] = {
    "stream": {
        "examples": 1000,
        "epochs": 1,
        "anchor_steps": 5,
        "fisher_examples": 100,
        "importance_examples": 100,
        "fit_epochs": 2,
    },
    "episodic": {
        "episodes": 12,
        "meta_batch": 2,
        "test_episodes": 4,
        "test_queries": 5,
        "width": 8,
    },
}

ENCODED: Values = {"width": 256, "optimizer": "adam", "learning_rate": 1e-3}
"""What any benchmark's settings become with an encoder."""
ENCODED_NETWORKS = {"stream": "mlp", "episodic": "bottleneck"}
# HAL's penalty pulls the weights towards their next step, and Adam's momentum feeds that back.
HAL = {"hal": {"optimizer": "sgd", "learning_rate": 0.05}}
ENCODED_METHODS: dict[str, Values] = {"ranpac-adapted": {"lora_rank": 8}, **HAL}
ORDERED: Values = {"order": "given", "batch_size": 1, "epochs": 1}
"""One row at a time, so that each prediction knows every earlier label."""
DRIFTING: Values = {"optimizer": "sgd", "learning_rate": 0.1, "clip": 1.0}
"""Replaces Adam on an ordered stream, where its momentum lags behind a change."""

_CLOSED_FORM_BATCH = 1000
_CLOSED_FORM_ORDERED = 100  # Each step's prediction needs a solve.
_IN_TIME_BATCH = 32  # It learns one row after another, so this is only how often it is logged.

# With their own papers' values, these learn almost nothing in a short run.
SHORT_RUN: dict[str, Values] = {
    "dpmm": {"concentration": 10.0},
    "osaka": {"first_order": False, "buffer_size": 4},
    "osml": {"first_order": False},
    "bomvi": {"log_variance": -10.0},
    "protonet": {"metric": "cosine", "scale": 4.0},
}
# Chosen on validation classes: with the published values, a short run learns less.
FEW_SHOT: Values = {
    "inner_kl_weight": 1e-5,
    "kl_phi_scale": 1e-5,
    "outer_support_weight": 0.0,
    "means": "two",
    "test_input_scale": 0.004,
}

_FITTED = {"network": None, "width": None, "epochs": None}  # Chosen once the data are read.
OWN = {
    "stream": Benchmark(
        family="stream",
        summary="your data, in batches",
        datasets=(),
        defaults=_FITTED | {"optimizer": "adam", "learning_rate": 1e-3, "batch_size": 32},
        methods=HAL,
    ),
    "episodic": Benchmark(
        family="episodic",
        summary="your data, in episodes",
        datasets=(),
        defaults=_FITTED | FEW_SHOT,
        methods=SHORT_RUN,
    ),
}


def presets(method: str, preset: Benchmark, budget: str, given: Values) -> Values:
    """The values that a method starts from on some data, given the general settings typed."""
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
        own = preset.defaults | preset.methods.get(method, {})
        own = own if "encoder" in preset.defaults else {}
        layers |= {n: own.get(n, v) for n, v in ENCODED.items()} | rates
        layers |= ENCODED_METHODS.get(method, {})
        last |= {"network": ENCODED_NETWORKS[entry.family], "augment": False}
        last.pop("sharpness", None)  # A preset's was chosen for another network.
    if entry.in_time:
        layers |= ORDERED | {"batch_size": _IN_TIME_BATCH}
    elif entry.family == "stream" and (chosen.get("order") == "given" or given.get("time_column")):
        layers |= ORDERED | ({} if entry.needs.optimizer else {"batch_size": _CLOSED_FORM_ORDERED})
        is_plain = given.get("optimizer", "sgd") == "sgd" and "lora_rank" not in given
        if layers.get("optimizer") == "adam" and is_plain:
            layers |= DRIFTING
    # A user's setting may have the name of one of ours, and another meaning.
    is_text = {name: each.rule.type is str for name, each in entry.settings.items()}
    found = (layers | last | entry.variant).items()
    return {n: v for n, v in found if is_text.get(n, isinstance(v, str)) == isinstance(v, str)}
