"""The targets of `cljax.reproduce`: each table, and the runs behind it. It does not import JAX."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from cljax.studies.papers import entries, long_streams, published_quantile, published_vcbml
from cljax.studies.papers import episodic_tables as episodic
from cljax.studies.papers import stream_tables as stream
from cljax.studies.papers.recipes import Recipe

Recipes = dict[Any, Recipe]


class Target(NamedTuple):
    """A table: what it shows, what writes it in Markdown, and its runs under its rows' keys."""

    summary: str
    table: Callable[[entries.Entries], str]
    recipes: Recipes

    def stored(self, out: Path, budget: str) -> entries.Entries:
        return {key: entries.read(out, recipe, budget) for key, recipe in self.recipes.items()}


# Streams.

_SECONDS = {"rotated-mnist-20": 10.0, "permuted-mnist": 10.0, "split-mnist": 1.5}
_RATES = (0.025, 0.05, 0.1, 0.2, 0.4, 0.8)
_SGD_RATES = (0.05, 0.1, 0.2, 0.4)
_SPLIT_RATES = (0.01, 0.03, 0.1)
_ADAM_RATES = (1e-4, 3e-4, 1e-3, 3e-3)
_LINEAR_RATES = (3e-4, 1e-3, 3e-3, 1e-2)
_UNPUBLISHED = ("quantile", "er-ace", "cls-er")
_PRINTED: dict[str, Any] = {"estimator": "variance", "risks": "batch"}
_AS_PRINTED = "quantile --estimator variance --risks batch"
_PROBE: dict[str, Any] = {"network": "linear", "epochs": 10, "schedule": "cosine"}


def _stream(method: str, benchmark: str, seeds: int, *rates: float, **given: Any) -> Recipe:
    """With `rates`, the learning rate is chosen among them."""
    seconds = _SECONDS.get(benchmark, 2.5) * (2 if method in ("gss", "hal") else 1)
    grid = {"learning_rate": rates} if rates else {}
    return Recipe(method, benchmark, seeds, seconds, given, grid)


def _rotated(method: str, seeds: int, *rates: float, **given: Any) -> Recipe:
    return _stream(method, "rotated-mnist", seeds, *rates, **given)


def _standard(method: str, benchmark: str) -> Recipe:
    rates = _SPLIT_RATES if benchmark == "split-mnist" else _SGD_RATES
    seeds = 10 if (method, benchmark) == ("er", "split-mnist") else 3  # Its seeds differ widely.
    return _stream(method, benchmark, seeds, *(rates if method in ("joint", *_UNPUBLISHED) else ()))


def _plus(benchmark: str, seeds: int) -> Recipes:
    """`quantile-plus`, each of its parts changed in turn, and ER with its optimiser and average."""
    own = Recipe("quantile-plus", benchmark, 10, 5 if benchmark == "rotated-mnist" else 40)
    values = own.config("cpu").settings
    shared = {name: values[name] for name in ("optimizer", "average_decay", "replay_size")}

    def changed(*rates: float, method: str = own.method, **given: Any) -> Recipe:
        return replace(_stream(method, benchmark, seeds, *rates, **given), seconds=own.seconds)

    er = changed(0.005, 0.01, 0.02, 0.04, method="er", means="two", **shared)
    rows = {
        "`quantile-plus`": own,
        "`er`, with the same optimiser, average and draw": er,
        "SGD for Muon": changed(*_SGD_RATES, optimizer="sgd"),
        "No weight average": changed(average_decay=0.0),
        "No logit replay": changed(logit_weight=0.0),
    }
    if values["rho"]:
        rows["No risk measure"] = changed(rho=0.0)
        rows["A Gaussian quantile for CVaR"] = changed(estimator="gaussian")
        rows["A KDE quantile for CVaR"] = changed(estimator="kde")
    else:
        rows["With CVaR over examples"] = changed(rho=0.5)
    rows["CVaR over environments"] = changed(rho=0.5, risks="environment")
    return {(benchmark, name): recipe for name, recipe in rows.items()}


def _dinov2(size: str, side: int = 112) -> dict[str, Any]:
    return {"encoder": f"facebook/dinov2-{size}", "image_size": side}


def _on_features(benchmark: str, closed_form: str, **encoder: Any) -> Recipes:
    """Closed-form learners at their defaults, and gradient methods with their rates tuned."""
    recipes = {
        method: _stream(method, benchmark, 3 if method == "ranpac" else 1, **encoder)
        for method in closed_form.split()
    }
    for method in ("er", "derpp"):
        recipes[method] = _stream(method, benchmark, 3, *_ADAM_RATES, **encoder)
    return recipes | {"joint": _stream("joint", benchmark, 3, *_LINEAR_RATES, **encoder, **_PROBE)}


def _pacs(row: str, method: str, **given: Any) -> Recipes:
    """A linear head chooses among four rates, on validation images of its training domains."""
    # Muon's rates are on another scale, and ranpac has none.
    rates = {"quantile-plus": (3e-3, 1e-2, 3e-2, 0.1), "ranpac": ()}.get(method, _LINEAR_RATES)
    given = _dinov2("small") | ({"network": "linear"} if rates else {}) | given
    return {
        (row, domain): _stream(method, "pacs", 5, *rates, held_out=domain, **given)
        for domain in ("art_painting", "cartoon", "photo", "sketch")
    }


_ON_FEATURES = {
    "banking77": (
        "Banking77 in 7 stages, on all-MiniLM-L6-v2",
        _on_features("split-banking77", "ranpac acil klda slda fecam ncm"),
    ),
    "cifar-small": (
        "CIFAR-100 in 10 stages, on DINOv2-small at 112 pixels",
        _on_features("split-cifar100", "ranpac acil klda slda ncm", **_dinov2("small")),
    ),
    "cifar-base": (
        "CIFAR-100 in 10 stages, on DINOv2-base at 112 pixels",
        _on_features("split-cifar100", "ranpac slda ncm", **_dinov2("base")),
    ),
    "cifar-224": (
        "CIFAR-100 in 10 stages, on DINOv2-small at 224 pixels",
        _on_features("split-cifar100", "ranpac acil ncm", **_dinov2("small", 224)),
    ),
    "mnist": (
        "Split MNIST, on raw pixels",
        _on_features("split-mnist", "acil klda slda ncm ranpac")
        | {method: _standard(method, "split-mnist") for method in ("er", "derpp")}
        | {"joint": _stream("joint", "split-mnist", 3, *_SPLIT_RATES, **_PROBE)},
    ),
}

# Episodes.


def _episodic(method: str, seconds: float, seeds: int = 1, **own: tuple[float, float]) -> Recipe:
    """Every method chooses among two rates and two values of one setting of its own."""
    grid: dict[str, Any] = {"learning_rate": (3e-3, 1e-2)} | (own or {"inner_rate": (0.1, 0.3)})
    return Recipe(method, "four-domains", seeds, seconds, grid=grid, calibration=True)


def _encoded(method: str, seconds: float, **own: tuple[float, float]) -> Recipe:
    """The same tuning on features, where lower rates do better."""
    grid = _episodic(method, seconds, 3, **own).grid | {"learning_rate": (1e-3, 3e-3)}
    return Recipe(method, "four-domains-features", 3, seconds, grid=grid)


def _like(recipe: Recipe, method: str = "", seeds: int = 1, **given: Any) -> Recipe:
    """A variant that takes the choice of a recipe's sweep."""
    variant = replace(recipe, method=method or recipe.method, seeds=seeds, given=given)
    return replace(variant, grid={}, tuned_as=recipe, oracle=False, calibration=False)


def _plda(seconds: float = 30, seeds: int = 1, **given: Any) -> Recipe:
    return Recipe("plda", "four-domains-features", seeds, seconds, given)


def _by_method(*recipes: Recipe) -> Recipes:
    return {recipe.method: recipe for recipe in recipes}


def _shared(method: str, components: int, seeds: int) -> Recipe:
    """Too few components for the data sets, so the KL's weight is chosen on all four."""
    given = {"components": components}
    grid: dict[str, Any] = {"nu": (0.001, 0.01, 0.1, 1.0)}
    return Recipe(method, "four-domains", seeds, 300, given, grid, tuning_domains="all")


_VCBML = replace(_episodic("vcbml", 400, 3, nu=(0.01, 0.1)), oracle=True)
_FOUR = _by_method(
    _episodic("toe", 300),
    _episodic("tfs", 300),
    _episodic("ftml", 330),
    _episodic("osml", 550, search_rate=(0.1, 0.3)),
    _episodic("dpmm", 900, 3, concentration=(1.0, 10.0)),
    _episodic("osaka", 400, modulation=(0.25, 2.5)),
    _episodic("bomvi", 350, nu=(0.01, 0.1)),
    replace(_episodic("vcbml-printed", 900), calibration=False),
    _VCBML,
    _episodic("maml", 300, 3),
    _episodic("anil", 170),
    _episodic("reptile", 370),
    _episodic("protonet", 180, scale=(3.0, 5.0)),
)
_ENCODED = _by_method(
    _encoded("toe", 20),
    _encoded("tfs", 20),
    _encoded("ftml", 20),
    _encoded("osml", 60),
    _encoded("dpmm", 60, concentration=(1.0, 10.0)),
    _encoded("osaka", 30),
    _encoded("bomvi", 60, nu=(0.01, 0.1)),
    replace(_encoded("vcbml", 120, nu=(0.01, 0.1)), oracle=True),
    _encoded("maml", 20),
    _encoded("anil", 15),
    _encoded("reptile", 15),
    _encoded("protonet", 10, scale=(4.0, 10.0)),
    _encoded("routed", 15, scale=(4.0, 10.0)),
    _plda(seeds=3),
)
_BY_SIZE = {
    1: _shared("vcbml", 1, 3),
    2: _shared("vcbml", 2, 1),
    4: _like(_VCBML, components=4),
    6: _VCBML,
}
_ORDERS = {
    "Reversed": "vgg_flowers,mini_imagenet,cifar_fs,omniglot",
    "Omniglot third": "cifar_fs,vgg_flowers,omniglot,mini_imagenet",
}
_ROUTED = _episodic("routed", 330, 3, scale=(3.0, 5.0))
_SWITCHING = "four-domains-switching"


def _meta_continual(method: str, seconds: float, **own: tuple[float, float]) -> Recipe:
    grid: dict[str, Any] = {"learning_rate": (3e-3, 1e-2)} | own
    recipe = Recipe(method, "omniglot-meta-continual", 1, seconds, grid=grid)
    return replace(recipe, tuning_domains="all", ways=long_streams.WAYS)


def _plastic(method: str, **grid: tuple[float, ...]) -> Recipe:
    """A remedy chooses among four settings. The first is given, so that the entry has a name."""
    given = {name: values[0] for name, values in grid.items() if method == "sgd"}
    return Recipe(method, "plasticity-mnist", 2, 120, given, dict(grid))


_GEMCL = _meta_continual("gemcl", 500, prior_variance=(1.0, 10.0))

TARGETS = {
    "quantile-table-1": Target(
        "seven methods, and quantile replay as printed, by four held-out angles",
        stream.table_1,
        {
            (method, angle): _rotated(method, 3 if method == "gss" else 10, held_out=str(angle))
            for method, angles in published_quantile.TABLE_1.items()
            for angle in angles
        }
        | {
            (_AS_PRINTED, angle): _rotated("quantile", 10, held_out=str(angle), **_PRINTED)
            for angle in published_quantile.TABLE_1["quantile"]
        },
    ),
    "quantile-table-2": Target(
        "six values of alpha",
        stream.table_2,
        {alpha: _rotated("quantile", 10, alpha=alpha) for alpha in published_quantile.TABLE_2},
    ),
    "quantile-figure-1": Target(
        "memorisation and generalisation against memory size",
        stream.figure_1,
        {
            (size, draws): _rotated("quantile", 5, memory_size=size, risk_batches=draws)
            for size in (200, 1000, 5000, 10_000, 20_000)
            for draws in ((3, 6, 12) if size == 20_000 else (3,))
        },
    ),
    "quantile-fair": Target(
        "Table 1 at 150 degrees with tuned rates and stage boundaries, shuffled and sequential",
        stream.fair,
        # The best rates are near the edge of stability, where one seed's score is largely luck.
        {
            (order, row): replace(
                _rotated(name, 5, *_RATES, order=order, **cut | own), tuning_seeds=3
            )
            for order, cut in (("shuffled", {"pieces": 6}), ("sequential", {}))
            for row, name, own in (
                *((name, name, {}) for name in published_quantile.TABLE_1),
                (_AS_PRINTED, "quantile", _PRINTED),
            )
        },
    ),
    "quantile-theory": Target(
        "Theorem 1 and Proposition 1 against a convex simulation", stream.bounds, {}
    ),
    "standard-mnist": Target(
        "three standard benchmarks at memory 500, against the DER paper",
        stream.standard,
        {
            (benchmark, method): _standard(method, benchmark)
            for benchmark in published_quantile.STANDARD_BENCHMARKS
            for method in (*published_quantile.STANDARD, *_UNPUBLISHED)
            if method in published_quantile.STANDARD or benchmark == "split-mnist"
        },
    ),
    "incremental-banking77": Target(
        "the class-incremental baselines on all-MiniLM-L6-v2, with tuned rates",
        stream.baselines,
        {
            name: _stream(name, "split-banking77", 1 if name == "gem" else 3, *_ADAM_RATES)
            for name in ("icarl", "bic", "wa", "gdumb", "mir", "lwf", "mas", "gem")
        },
    ),
    "vcbml-table-1": Target(
        "thirteen methods: the mean over the data sets so far",
        episodic.by_stage("Method", published_vcbml.TABLE_1),
        _FOUR,
    ),
    "vcbml-table-2": Target(
        "each data set after the first stage and after the last", episodic.table_2, _FOUR
    ),
    "vcbml-table-3": Target(
        "the most components allowed", episodic.by_stage("K", published_vcbml.TABLE_3), _BY_SIZE
    ),
    "vcbml-table-4": Target(
        "the ablations",
        episodic.by_stage("Method", published_vcbml.TABLE_4),
        {name: _FOUR.get(name) or _like(_VCBML, name) for name in published_vcbml.TABLE_4},
    ),
    "vcbml-figure-3": Target(
        "each data set's accuracy through the stages", episodic.forgetting, _FOUR
    ),
    "vcbml-figure-4": Target(
        "the components' weights on each data set", episodic.separation, {"vcbml": _VCBML}
    ),
    "vcbml-order": Target(
        "the data sets in other orders",
        episodic.orders,
        {
            (order, name): _like(_FOUR[name], domains=domains)
            for order, domains in _ORDERS.items()
            for name in ("maml", "vcbml")
        },
    ),
    "vcbml-kl": Target(
        "the KL's weight, where a component must serve several data sets",
        episodic.kl_weight,
        {
            "maml": _FOUR["maml"],
            "vcbml --components 1": _BY_SIZE[1],
            "vcbml-map --components 1": _shared("vcbml-map", 1, 1),
            "vcbml --components 2": _BY_SIZE[2],
        },
    ),
    "vcbml-concentration": Target(
        "the CRP's concentration, on the built-in three domains",
        episodic.concentration,
        {
            alpha: Recipe("vcbml", "three-domains", 1, 90, {"concentration": alpha})
            for alpha in (1e-30, 1e-6, 1.0, 100.0, 1e6)
        },
    ),
    "vcbml-uncertainty": Target(
        "calibration as it is, and with two remedies", episodic.uncertainty, _FOUR
    ),
    "vcbml-features": Target(
        "every episodic method on a pretrained DINOv2", episodic.final, _ENCODED
    ),
    "vcbml-features-ablations": Target(
        "the ablations there",
        episodic.final,
        _by_method(
            _ENCODED["vcbml"],
            *(_like(_ENCODED["vcbml"], f"vcbml-{name}", 3) for name in ("delta", "map", "nor")),
        ),
    ),
    "vcbml-inputs": Target(
        "VC-BML with and without a model of its inputs",
        episodic.final,
        {
            "vcbml": _VCBML,
            "vcbml --no-model-inputs": _like(_VCBML, model_inputs=False),
        },
    ),
    "vcbml-oracle": Target(
        "an oracle that no learner can reach: components weighted by the query labels",
        episodic.oracle,
        {"From scratch": _VCBML, "On DINOv2": _ENCODED["vcbml"]},
    ),
    "routed": Target(
        "cljax's own mixture, beside the best of the others",
        episodic.routed,
        {"routed": _ROUTED, "routed --components 1": _like(_ROUTED, components=1)}
        | {name: _FOUR[name] for name in ("dpmm", "vcbml", "protonet", "maml")},
    ),
    "routed-long": Target(
        "`routed` at the long budget",
        episodic.final,
        {"routed": replace(_like(_ROUTED), budget="long", seconds=4000)},
    ),
    "plda": Target(
        "cljax's own conjugate mixture, on a pretrained DINOv2",
        episodic.final,
        {
            "plda": _ENCODED["plda"],
            "plda --pooling two-layers --episodes 1000": _plda(
                200, pooling="two-layers", episodes=1000
            ),
            "plda --components 1": _plda(components=1),
            "plda --scoring gaussian": _plda(scoring="gaussian"),
            "plda --shots 1": _plda(shots=1),
        },
    ),
    "plda-switching": Target(
        "the same as the four data sets switch",
        episodic.switching,
        {"plda": Recipe("plda", _SWITCHING, 3, 30, _dinov2("small") | {"pooling": "class"})},
    ),
    "routed-switching": Target(
        "online accuracy as the four data sets switch",
        episodic.switching,
        {
            recipe.method: replace(_like(recipe), benchmark=_SWITCHING)
            for recipe in (_ROUTED, _FOUR["osaka"], _FOUR["dpmm"], _FOUR["maml"])
        },
    ),
    "meta-continual": Target(
        "Omniglot as a stream of up to 600 classes",
        long_streams.meta_continual,
        {
            "gemcl --budget long": replace(_like(_GEMCL), budget="long", seconds=1200),
            "gemcl": _GEMCL,
            "protonet": _meta_continual("protonet", 500, scale=(0.03, 0.1)),
            "oml": _meta_continual("oml", 900, inner_rate=(0.001, 0.01)),
        },
    ),
    "plasticity": Target(
        "online accuracy over 500 permutations, with three remedies",
        long_streams.plasticity,
        {
            "Adam": _plastic("sgd"),
            "L2-init": _plastic("sgd", l2_init=(1e-4, 3e-4, 1e-3, 3e-3)),
            "Shrink and perturb": _plastic("sgd", shrink=(1e-4, 1e-3), perturb=(1e-2, 3e-2)),
            "ReDo": _plastic("redo", threshold=(0.0, 0.025, 0.1, 0.3)),
        },
    ),
    "quantile-plus": Target(
        "cljax's own stream learner, and which part earns what",
        stream.plus,
        _plus("rotated-mnist", 10) | _plus("rotated-mnist-20", 3),
    ),
    **{
        f"features-{name}": Target(
            f"closed-form learners and replay: {summary}", stream.on_features(name), recipes
        )
        for name, (summary, recipes) in _ON_FEATURES.items()
    },
    "quantile-pacs": Target(
        "PACS on DINOv2-small at 112 pixels, with each domain held out in turn",
        stream.pacs,
        _pacs("`er`", "er")
        | _pacs("`derpp`", "derpp")
        | _pacs("`quantile`", "quantile")
        | _pacs("`quantile-plus`", "quantile-plus")
        | _pacs("`ranpac`", "ranpac"),
    ),
    "quantile-pacs-risk": Target(
        "what the risk measure earns there",
        stream.pacs_risk,
        _pacs("`quantile --alpha 0.5`: the mean", "quantile", alpha=0.5)
        | _pacs("`quantile --alpha 0.9`", "quantile", alpha=0.9)
        | _pacs("`quantile --alpha 0.99`", "quantile", alpha=0.99)
        | _pacs("`quantile --alpha 0.9999`", "quantile")
        | _pacs("`quantile-plus --rho 0`: no risk measure", "quantile-plus", rho=0.0)
        | _pacs("`quantile-plus`: CVaR over examples", "quantile-plus")
        | _pacs("`quantile-plus --risks environment`", "quantile-plus", risks="environment"),
    ),
}
