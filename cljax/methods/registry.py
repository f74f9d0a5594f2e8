"""The table of methods. It imports none of them, so that the command line starts at once.

A method's settings are the keyword-only arguments of its factory that are annotated with a
range from `cljax.checks`. Their help is the docstring's "Args" section, or else `maml`'s.
"""

import ast
import functools
import importlib
import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import griffe

from cljax import checks, plugins
from cljax.checks import InputError, Kind, Rule, Setting
from cljax.plugins import Needs


@dataclass(frozen=True)
class Method:
    """A line of the table.

    Attributes:
        factory: "module:function", within this package.
        feed: "stage" trains on each stage in turn; "cumulative" on all so far; "pooled" on all of
            them shuffled together.
        variant: Settings that define it, and so outrank every preset. A flag still changes them.
        suggested: Settings that outrank a benchmark's defaults, but not its preset for the method.
        in_time: Whether it learns and scales rows one after another, and forgets the old ones.
    """

    factory: str
    summary: str
    feed: Literal["stage", "cumulative", "pooled"] = "stage"
    needs: Needs = field(default_factory=Needs)
    variant: dict[str, Any] = field(default_factory=dict)
    suggested: dict[str, Any] = field(default_factory=dict)
    in_time: bool = False

    @property
    def family(self) -> str:
        return "episodic" if self.factory.startswith("episodic.") else "stream"

    @property
    def sized_by_class(self) -> bool:
        """Whether --memory-per-class sets the size of its memory."""
        own = self.settings
        stores = self.family == "stream" and "memory_size" in own
        return stores and (self.needs.quotas or "memory_per_class" not in own)

    def load(self) -> Callable[..., Any]:
        module, name = self.factory.split(":")
        return getattr(importlib.import_module(f"cljax.methods.{module}"), name)

    @functools.cached_property
    def settings(self) -> dict[str, Setting]:
        """Read from the source: `inspect` would import JAX, which takes over a second."""
        module, name = self.factory.split(":")
        path = Path(__file__).parent / f"{module.replace('.', '/')}.py"
        function = griffe.visit(path.stem, path, path.read_text("utf-8"))[name]
        helps, found = _helps(function.docstring.value), {}
        for argument in function.parameters:
            if argument.kind is griffe.ParameterKind.keyword_only and (
                rule := _rule(str(argument.annotation))
            ):
                text = helps.get(argument.name) or METHODS["maml"].settings[argument.name].help
                found[argument.name] = _own(rule, ast.literal_eval(str(argument.default)), text)
        return found


class _Own(Method):
    """A user's factory. Its keyword-only numbers, switches and texts are its settings."""

    @property
    def family(self) -> str:
        return getattr(self.load(), "family", "stream")

    def load(self) -> Callable[..., Any]:
        return plugins.imported_function(self.factory)

    @functools.cached_property
    def settings(self) -> dict[str, Setting]:
        helps, found = _helps(inspect.getdoc(self.load()) or ""), {}
        factory = inspect.unwrap(self.load(), stop=lambda f: not hasattr(f, "__signature__"))
        for name, argument in inspect.signature(factory).parameters.items():
            if argument.kind is argument.KEYWORD_ONLY and name != "stage":
                if argument.default is argument.empty:
                    raise InputError(f"{self.factory} needs a default for its setting {name}")
                is_float = argument.annotation in (float, "float")
                plain = _PLAIN_RULES.get(float if is_float else type(argument.default))
                rule = checks.rule_of(argument.annotation) or plain
                if rule and argument.default is not None:
                    # A user's code may branch on a float. A setting that has the name of one
                    # of MAML's may vary as that does.
                    like = METHODS["maml"].settings.get(name, Setting(rule, None, "")).rule
                    kind = Kind.EXACT | (like.kind & (Kind.STAGED | Kind.ROUNDING))
                    rule = checks.of_kind(rule, kind)
                    found[name] = _own(rule, argument.default, helps.get(name, ""))
        return found


_PLAIN_RULES = {
    bool: checks.rule_of(bool),
    float: checks.rule_of(checks.Real),
    int: Rule(int, "a whole number", lambda _: True),
    str: checks.TEXT,
}


@functools.cache
def method_named(name: str) -> Method:
    """A line of the table, or one for a user's "package.module:factory"."""
    if plugins.is_reference(name):
        needs = getattr(plugins.imported_function(name), "needs", Needs())
        return _Own(name, "your own", needs=needs)
    checks.require("method", name, METHODS)
    return METHODS[name]


def _own(rule: Rule, default: Any, text: str) -> Setting:
    """A method's own setting. Its learner takes any float as a tracer."""
    return Setting(checks.of_kind(rule, Kind.TRACED) if rule.type is float else rule, default, text)


def _helps(docstring: str) -> dict[str, str]:
    sections = griffe.Docstring(docstring).parse("google", warnings=False)
    described = (s.value for s in sections if s.kind is griffe.DocstringSectionKind.parameters)
    return {a.name: " ".join(a.description.split()) for section in described for a in section}


def _rule(annotation: str) -> Rule | None:
    if annotation.startswith("Literal["):
        return checks.one_of(*ast.literal_eval(annotation.removeprefix("Literal")))
    return checks.rule_of(bool if annotation == "bool" else getattr(checks, annotation, None))


_BOUNDARIES, _FEATURES = Needs(boundaries=True), Needs(features=True)
_BOTH = Needs(boundaries=True, features=True)
_EXEMPLARS = replace(_BOTH, quotas=True)
_CLOSED_FORM = Needs(optimizer=False, one_pass=True)


def _vcbml(summary: str, **variant: Any) -> Method:
    return Method("episodic.vcbml.algorithm:vcbml", summary, variant=variant)


METHODS = {
    "quantile": Method("stream.quantile:quantile", "quantile replay (Kim and Saad)"),
    "quantile-plus": Method(
        "stream.quantile_plus:quantile_plus",
        "cljax's own: replay, a risk measure, Muon and weight averaging",
        suggested={"optimizer": "muon", "learning_rate": 0.01},
    ),
    "sgd": Method("stream.sgd:sgd", "plain training: the lower reference"),
    "joint": Method("stream.sgd:sgd", "all stages at once: the upper reference", "pooled"),
    "er": Method("stream.er:er", "experience replay"),
    "der": Method("stream.der:der", "replay of stored logits"),
    "derpp": Method("stream.der:derpp", "replay of stored logits and labels"),
    "ewc": Method("stream.ewc:ewc", "online elastic weight consolidation", needs=_BOUNDARIES),
    "gss": Method("stream.gss:gss", "replay of examples with unusual gradients"),
    "hal": Method("stream.hal:hal", "replay with hindsight anchors", needs=_BOTH),
    "agem": Method(
        "stream.agem:agem", "gradients kept from opposing the memory's", needs=_BOUNDARIES
    ),
    "er-ace": Method("stream.er_ace:er_ace", "replay with an asymmetric cross-entropy"),
    "si": Method("stream.si:si", "synaptic intelligence", needs=_BOUNDARIES),
    "cls-er": Method("stream.cls_er:cls_er", "replay guided by two weight averages"),
    "mir": Method("stream.mir:mir", "replay of what a step would harm most"),
    "gem": Method(
        "stream.gem:gem", "gradients kept from opposing any earlier stage's", needs=_BOUNDARIES
    ),
    "mas": Method("stream.mas:mas", "memory-aware synapses", needs=_BOUNDARIES),
    "lwf": Method(
        "stream.lwf:lwf", "distillation from the last stage's network", needs=_BOUNDARIES
    ),
    "icarl": Method(
        "stream.icarl:icarl", "distillation, and the nearest exemplars", needs=_EXEMPLARS
    ),
    "bic": Method("stream.bic:bic", "exemplars, and a fitted bias correction", needs=_EXEMPLARS),
    "wa": Method("stream.wa:wa", "exemplars, and weight aligning", needs=_EXEMPLARS),
    "gdumb": Method(
        "stream.gdumb:gdumb",
        "a fresh network, trained on a balanced memory alone",
        variant={"schedule": "cosine"},
    ),
    "redo": Method("stream.redo:redo", "plain training that starts dormant units afresh"),
    "drift": Method(
        "stream.drift:drift",
        "cljax's own: a mixture of online experts, for rows in order of time",
        needs=Needs(optimizer=False, one_pass=True),
        in_time=True,
    ),
    "ncm": Method("closed_form.class_means:ncm", "the nearest class mean", needs=_CLOSED_FORM),
    "slda": Method(
        "closed_form.class_means:slda", "streaming linear discriminant analysis", needs=_CLOSED_FORM
    ),
    "fecam": Method(
        "closed_form.class_means:fecam", "a covariance for each class", needs=_CLOSED_FORM
    ),
    "acil": Method(
        "closed_form.random_features:acil", "ranpac at a fixed ridge", needs=_CLOSED_FORM
    ),
    "ranpac": Method(
        "closed_form.random_features:ranpac",
        "ridge regression on random features",
        needs=_CLOSED_FORM,
    ),
    "klda": Method(
        "closed_form.random_features:klda", "slda on random Fourier features", needs=_CLOSED_FORM
    ),
    "ranpac-adapted": Method(
        "closed_form.adapted:ranpac_adapted",
        "ranpac on a network that is tuned on the first stage",
        needs=_BOTH,
    ),
    "vcbml": _vcbml("a CRP mixture of meta-learners (Zhang et al.)"),
    "vcbml-printed": Method(
        "episodic.vcbml.printed:vcbml_printed", "VC-BML exactly as its paper prints it"
    ),
    "vcbml-delta": _vcbml(
        "VC-BML with every variance fixed at 1e-5",
        learn_variance=False,
        log_variance=math.log(1e-5),
    ),
    "vcbml-map": _vcbml(
        "VC-BML with point estimates, and the prior as a penalty",
        learn_variance=False,
        weight_samples=0,
        test_samples=0,
    ),
    "vcbml-nor": _vcbml("VC-BML with the KL at full weight", nu=1.0),
    "routed": Method(
        "episodic.routed:routed",
        "cljax's own: a mixture routed by its inputs",
        needs=_FEATURES,
    ),
    "plda": Method(
        "episodic.plda:plda",
        "cljax's own: a CRP mixture of linear discriminants, with no gradient",
        needs=Needs(optimizer=False),
    ),
    "maml": Method("episodic.maml:maml", "MAML, trained on through every stage"),
    "tfs": Method("episodic.tfs:tfs", "MAML, started afresh on each stage", needs=_BOUNDARIES),
    "toe": Method(
        "episodic.tfs:tfs",
        "MAML, started afresh on all data so far",
        "cumulative",
        needs=_BOUNDARIES,
    ),
    "ftml": Method("episodic.ftml:ftml", "MAML on a memory of past episodes"),
    "dpmm": Method("episodic.dpmm:dpmm", "a Dirichlet process mixture of starting points"),
    "osml": Method(
        "episodic.osml:osml", "pathways through a growing set of blocks", needs=_BOUNDARIES
    ),
    "osaka": Method(
        "episodic.osaka:osaka",
        "fast weights, and slow ones that learn at shifts",
    ),
    "bomvi": Method(
        "episodic.bomvi:bomvi",
        "one Gaussian, held near the last stage's",
        needs=_BOUNDARIES,
    ),
    "anil": Method(
        "episodic.anil:anil",
        "MAML that adapts the last layer alone",
        needs=_FEATURES,
        suggested={"inner_steps": 10, "test_steps": 20},
    ),
    "reptile": Method(
        "episodic.reptile:reptile",
        "steps towards the adapted weights",
        suggested={"inner_steps": 3, "test_steps": 20},
    ),
    "protonet": Method(
        "episodic.protonet:protonet", "the nearest class mean of the features", needs=_FEATURES
    ),
    "oml": Method(
        "episodic.oml:oml", "features on which a head learns one example at a time", needs=_FEATURES
    ),
    "gemcl": Method("episodic.gemcl:gemcl", "a Bayesian Gaussian for each class", needs=_FEATURES),
}
