"""The settings that belong to no one method, each with its kind. This does not import JAX."""

import functools
from typing import Any

from cljax import checks, plugins
from cljax.checks import (
    TEXT,
    Count,
    Fraction,
    Kind,
    Natural,
    Positive,
    Rule,
    Setting,
    Share,
    Speed,
    Weight,
    one_of,
)
from cljax.methods.registry import method_named

_READS, _CUTS, _FEEDS, _FIXED = Kind.READS, Kind.CUTS, Kind.FEEDS, Kind.FIXED
_TRAINS, _ENCODES, _CODE, _RUN = Kind.TRAINS, Kind.ENCODES, Kind.CODE, Kind.RUN
_TUNED, _SHOWN = Kind.TUNED, Kind.SHOWN
_DESCENT = Kind.TRAINS | Kind.TRACED | Kind.TUNED


def _setting(annotation: Any, default: Any, text: str, kind: Kind = Kind.PLAIN) -> Setting:
    return Setting(checks.of_kind(annotation, kind), default, text)


def _or_own(*choices: str) -> Rule:
    wanted = f"one of {', '.join(choices)}, or package.module:name"
    return Rule(str, wanted, lambda value: value in choices or plugins.is_reference(value))


DENSE = ("mlp", "linear", "bottleneck")
INITIALISED = ("resnet18", "resnet32")
"""The networks that take --init."""
CHANNELS = {
    "cifar100": ((0.5071, 0.4867, 0.4408), (0.2675, 0.2565, 0.2761)),
    "imagenet": ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
}
"""The means and deviations that --normalize names."""
_NETWORKS = one_of(*DENSE, "conv3", "conv4", "resnet12", *INITIALISED)
_OPTIMIZERS = _or_own("sgd", "adam", "adamw", "muon")
_ERRORS = _or_own("auto", "squared_error", "absolute_error")
_OWN_MODEL = Rule(str, "package.module:factory", lambda v: not v or plugins.is_reference(v))
_RATE = "The optimiser's step size."
_WIDTH = "The network's hidden units, or its first layer's channels."
_CLASS_ORDER = Rule(
    str, "natural, random or a seed", lambda v: v in ("natural", "random") or v.isdecimal()
)
_POOLINGS = one_of("auto", "class", "mean", "two-layers", "four-layers")
_SHARED = {
    "encoder": _setting(
        TEXT, "", "A pretrained encoder: a name on the Hugging Face Hub, or a folder.", _SHOWN
    ),
    "image_size": _setting(
        Natural,
        0,
        "The side to scale images to; 0 is the encoder's own, or decides from them.",
        _FIXED,
    ),
    "pooling": _setting(
        _POOLINGS, "auto", "Which of the encoder's tokens and layers to use.", _ENCODES | _FIXED
    ),
    "max_tokens": _setting(
        Natural, 0, "Where the encoder cuts a text; 0 is its own limit.", _ENCODES | _FIXED
    ),
    "prefix": _setting(
        TEXT, "", "What the encoder puts before each text, such as 'query: '.", _ENCODES | _FIXED
    ),
    "encoder_dtype": _setting(
        one_of("float32", "bfloat16"),
        "float32",
        "What the encoder's products are rounded to.",
        _ENCODES | _FIXED,
    ),
    "lora_rank": _setting(
        Natural,
        0,
        "Tune the encoder with adapters of this rank; 0 freezes it.",
        _ENCODES | _FIXED | _TRAINS,
    ),
    "lora_alpha": _setting(Positive, 8.0, "Scales those adapters' effect.", _FIXED | _TRAINS),
    "schedule": _setting(
        one_of("constant", "cosine", "step"),
        "constant",
        "How the rate falls within each stage: not at all, along a cosine to 0, or to a tenth "
        "after 70% of the stage and again after 90%.",
        _TRAINS | _TUNED,
    ),
    "momentum": _setting(Fraction, 0.0, "The momentum of --optimizer sgd.", _DESCENT),
    "weight_decay": _setting(
        Weight, 0.0, "Add this multiple of the weights to each gradient.", _DESCENT
    ),
    "l2_init": _setting(
        Weight, 0.0, "Penalise the squared distance from the first weights by this.", _DESCENT
    ),
    "shrink": _setting(Fraction, 0.0, "The share of each weight that a step takes away.", _DESCENT),
    "perturb": _setting(
        Weight, 0.0, "Each step adds noise of this size, relative to the first weights.", _DESCENT
    ),
    "clip": _setting(
        Weight, 0.0, "Scale a longer gradient down to this norm; 0 means never.", _DESCENT
    ),
    "model": _setting(
        _OWN_MODEL,
        "",
        "Your own network, as package.module:factory.",
        _TRAINS | _FIXED | _CODE | _SHOWN,
    ),
    "loss": _setting(_ERRORS, "auto", "What training descends.", _TRAINS | _CODE | _TUNED),
    "score": _setting(_ERRORS, "auto", "What a regression is judged by.", _CODE | _RUN),
    "augment": _setting(bool, False, "Crop and flip training images.", _TRAINS),
    "normalize": _setting(
        one_of("none", *CHANNELS),
        "none",
        "Scale each colour channel by a data set's statistics.",
        _TRAINS | _FIXED,
    ),
    "init": _setting(
        one_of("lecun", "he", "pytorch"),
        "lecun",
        "How resnet18's and resnet32's weights start.",
        _TRAINS,
    ),
    "dtype": _setting(
        one_of("float32", "bfloat16"), "float32", "What the network computes in.", _TRAINS
    ),
    "average_decay": _setting(
        Fraction,
        0.0,
        "The decay of a weight average that predicts; 0 means the latest weights.",
        _DESCENT,
    ),
    "task_free": _setting(bool, False, "Do not tell the method where stages begin and end."),
    "online": _setting(
        bool, False, "Also predict each example just before first training on it.", _RUN
    ),
    "test_on": _setting(
        one_of("all", "seen", "current"),
        "all",
        "The domains to test after each stage: all, those trained on so far, or the stage's own.",
        _RUN,
    ),
    "test_every": _setting(Natural, 0, "Also test after every so many steps; 0 means never.", _RUN),
    "on_host": _setting(
        Speed, False, "Stream the inputs from the host, even if they would fit.", _RUN
    ),
    "test_split": _setting(
        one_of("test", "val"), "test", "The split to report accuracy on.", _CUTS
    ),
}
GENERAL = {
    "stream": {
        "network": _setting(_NETWORKS, "mlp", "The network.", _TRAINS | _FIXED | _SHOWN),
        "width": _setting(Count, 100, _WIDTH, _TRAINS | _FIXED),
        "optimizer": _setting(
            _OPTIMIZERS, "sgd", "The optimiser.", _TRAINS | _CODE | _TUNED | _SHOWN
        ),
        "learning_rate": _setting(Positive, 0.1, _RATE, _DESCENT | _SHOWN),
        "batch_size": _setting(
            Count, 128, "The stream's examples in a step.", _FEEDS | _TUNED | _SHOWN
        ),
        "last_batch": _setting(
            one_of("even", "short"),
            "even",
            "Share a stage's shortfall among its batches, or leave it to the last, like PyTorch.",
            _FEEDS | _TUNED | _RUN,
        ),
        "epochs": _setting(Count, 1, "The passes over each stage.", _FEEDS | _TRAINS | _SHOWN),
        "order": _setting(
            one_of("sequential", "shuffled", "blended", "given"),
            "sequential",
            "Domains in turn, all mixed, each fading into the next, or with rows in their given "
            "order, scored by test-then-train.",
            _FEEDS | _RUN,
        ),
        "pieces": _setting(
            Count, 1, "The equal stages to cut a shuffled or given stream into.", _FEEDS | _CUTS
        ),
        "stages": _setting(
            Natural, 0, "How many splits, rotations or permutations; 0 is the usual.", _CUTS
        ),
        "first_classes": _setting(
            Natural, 0, "The classes in the first split; 0 is an even share.", _CUTS
        ),
        "class_order": _setting(
            _CLASS_ORDER,
            "natural",
            "The classes' order: natural, random by the first seed, or a seed.",
            _CUTS,
        ),
        "later_shots": _setting(
            Natural,
            0,
            "The examples of each class in every stage but the first; 0 means all.",
            _FEEDS | _CUTS,
        ),
        "blur": _setting(
            Share, 0.0, "The share of each stage that is dealt to the other stages.", _FEEDS | _CUTS
        ),
        "memory_per_class": _setting(
            Natural, 0, "If not 0, the memory's size is this many for each class in the data.", _RUN
        ),
        "overlap": _setting(
            Fraction, 0.5, "The share of a blended domain that is mixed.", _FEEDS | _RUN
        ),
        "held_out": _setting(TEXT, "none", "The name or angle of a domain not to train on.", _CUTS),
        "task_incremental": _setting(
            bool, False, "Test among a domain's own classes only.", _FEEDS | _RUN
        ),
        "measure_plasticity": _setting(
            bool, False, "Report dormant units and the features' rank by stage.", _TRAINS | _RUN
        ),
        "examples": _setting(
            Natural, 0, "Use at most this many of each split; 0 means all.", _CUTS
        ),
        **_SHARED,
    },
    "episodic": {
        "network": _setting(_NETWORKS, "conv4", "The network.", _TRAINS | _FIXED | _SHOWN),
        "width": _setting(Count, 32, _WIDTH, _TRAINS | _FIXED),
        "optimizer": _setting(
            _OPTIMIZERS, "adam", "The optimiser.", _TRAINS | _CODE | _TUNED | _SHOWN
        ),
        "learning_rate": _setting(Positive, 3e-3, _RATE, _DESCENT | _SHOWN),
        "domains": _setting(TEXT, "all", "The data sets in order, as a,b,a."),
        "episodes": _setting(Count, 1000, "The training episodes in a stage.", _FEEDS | _SHOWN),
        "switch_every": _setting(
            Natural, 0, "Make one stage, whose domain switches at random about this often.", _FEEDS
        ),
        "meta_batch": _setting(Count, 4, "The episodes in a step.", _FEEDS),
        "ways": _setting(Count, 5, "The classes in an episode.", _FEEDS | _SHOWN),
        "shots": _setting(Count, 5, "The support examples of each class.", _FEEDS | _SHOWN),
        "queries": _setting(Count, 5, "The queries of each class in training.", _FEEDS),
        "sharpness": _setting(
            Weight,
            0.0,
            "Calibrate: scale the logits by this, times the support features' variance between "
            "classes over that within them; 0 leaves them as they are.",
            Kind.TRACED | _TRAINS | _TUNED,
        ),
        "test_episodes": _setting(Count, 100, "The test episodes of each domain.", _FEEDS),
        "test_queries": _setting(Count, 15, "The queries of each class in testing.", _FEEDS),
        "test_ways": _setting(
            Natural, 0, "The classes in a test episode; 0 means as in training.", _FEEDS
        ),
        "test_shots": _setting(
            Natural, 0, "Its support examples of each class; 0 means as in training.", _FEEDS
        ),
        **_SHARED,
    },
}
OWN_DATA = {
    "scenario": _setting(
        one_of("whole", "splits", "rotations", "permutations", "angles"),
        "whole",
        "How to cut one source into stages.",
        _CUTS,
    ),
    "stages": _setting(Count, 5, "How many splits, rotations or permutations.", _CUTS),
    "split_seed": _setting(Natural, 0, "The seed of a split that the data lack.", _READS | _RUN),
    "test_share": _setting(
        Share,
        0.2,
        "The share of each class that such a split holds out; 0 trains on everything.",
        _CUTS,
    ),
    "keep_tests": _setting(
        Speed,
        True,
        "Keep the held-out examples in the run folder, for --from to test them again.",
        _RUN,
    ),
    "regression": _setting(bool, False, "The labels are quantities.", _READS | _FIXED | _RUN),
    "standardize": _setting(
        bool, True, "Scale numbers by the training examples, and bound far ones.", _READS | _FIXED
    ),
    "inputs": _setting(
        one_of("auto", "images", "sequences", "ids"),
        "auto",
        "What arrays hold, if it is not plain.",
        _READS | _FIXED,
    ),
    "class_depth": _setting(Natural, 0, "How many levels of folders name a class.", _READS | _RUN),
    "domain_folders": _setting(
        bool, False, "The top folders are domains, each with its classes.", _READS | _RUN
    ),
    "label_column": _setting(
        TEXT, "", "A table's label: a name, or a number from 1.", _READS | _RUN
    ),
    "label_columns": _setting(
        TEXT, "", "For several labels an example: their columns of 0 and 1, as a,b.", _READS | _RUN
    ),
    "label_separator": _setting(
        TEXT, "", "For several labels an example: what stands between them.", _READS | _RUN
    ),
    "text_column": _setting(TEXT, "", "A table's column of text, for --encoder.", _READS),
    "time_column": _setting(
        TEXT, "", "Sort a table's rows by this, and keep that order.", _READS | _RUN
    ),
    "domain_column": _setting(
        TEXT, "", "Make a stage of each value in this column.", _READS | _RUN
    ),
    "category_columns": _setting(
        TEXT, "", "A table's columns to read as categories, as a,b.", _READS
    ),
    "ignore_columns": _setting(TEXT, "", "A table's columns to leave out, as a,b.", _READS),
    "header": _setting(
        one_of("auto", "yes", "no"), "auto", "Whether a table has a header.", _READS | _RUN
    ),
    "decimal": _setting(
        one_of("auto", "point", "comma"), "auto", "A table's decimal mark.", _READS
    ),
    "date_order": _setting(
        one_of("auto", "day", "month"), "auto", "Which comes first in 01/02/24.", _READS
    ),
    "quotes": _setting(
        one_of("auto", "yes", "no"), "auto", "Whether quotes wrap a table's cells.", _READS | _RUN
    ),
    "encoding": _setting(TEXT, "", "A table's text encoding, such as cp1251.", _READS | _RUN),
}
"""The settings that only a run with --data has."""


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


@functools.cache
def settings_of(method: str, own_data: bool = False) -> dict[str, Setting]:
    """All that a method has: the general settings that apply to it, and its own."""
    entry = method_named(method)
    table = GENERAL[entry.family] | (OWN_DATA if own_data else {})
    if not entry.needs.optimizer:
        table = {name: each for name, each in table.items() if not each.is_(Kind.TRAINS)}
    if own_data:
        table.pop("domains", None)
    if "memory_size" not in entry.settings:
        table.pop("memory_per_class", None)
    return table | entry.settings


@functools.cache
def named(kind: Kind, family: str) -> tuple[str, ...]:
    """The names of a family's general settings of any of these kinds."""
    return tuple(name for name, each in (OWN_DATA | GENERAL[family]).items() if each.is_(kind))
