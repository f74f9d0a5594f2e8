"""The table of methods. It imports none of them, so that the command line starts at once.

A method's settings are the keyword-only arguments of its factory that are annotated with a
range from `cljax.checks`. Their help is the docstring's "Args" section, or else `maml`'s.
"""

import ast
import functools
import importlib
import inspect
import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from cljax import checks, plugins
from cljax.checks import InputError, Rule, Setting


@dataclass(frozen=True)
class Method:
    """A line of the table.

    Attributes:
        factory: "module:function", within the family's package.
        feed: "stage" trains on each stage in turn; "cumulative" on all so far; "pooled" on all of
            them shuffled together.
        variant: Settings that define it, and so outrank every preset. A flag still changes them.
        suggested: Settings that outrank a benchmark's defaults, but not its preset for the method.
    """

    family: Literal["stream", "episodic"]
    factory: str
    summary: str
    feed: Literal["stage", "cumulative", "pooled"] = "stage"
    variant: dict[str, Any] = field(default_factory=dict)
    suggested: dict[str, Any] = field(default_factory=dict)

    def load(self) -> Callable[..., Any]:
        module, function = self.factory.split(":")
        return getattr(importlib.import_module(f"cljax.methods.{self.family}.{module}"), function)

    @functools.cached_property
    def settings(self) -> dict[str, Setting]:
        module, name = self.factory.split(":")
        source = (Path(__file__).parent / self.family / f"{module}.py").read_text("utf-8")
        definitions = (node for node in ast.parse(source).body if isinstance(node, ast.FunctionDef))
        function = next(node for node in definitions if node.name == name)
        helps, found = _helps(ast.get_docstring(function)), {}
        for arg, default in zip(function.args.kwonlyargs, function.args.kw_defaults, strict=True):
            if default and (rule := _rule(arg.annotation)):
                text = helps.get(arg.arg) or METHODS["maml"].settings[arg.arg].help
                found[arg.arg] = Setting(rule, ast.literal_eval(default), text)
        return found


class _Own(Method):
    """A user's factory. Its keyword-only numbers, switches and texts are its settings."""

    def load(self) -> Callable[..., Any]:
        return plugins.imported_function(self.factory)

    @functools.cached_property
    def settings(self) -> dict[str, Setting]:
        helps, found = _helps(inspect.getdoc(self.load())), {}
        for name, argument in inspect.signature(self.load()).parameters.items():
            if argument.kind is argument.KEYWORD_ONLY:
                if argument.default is argument.empty:
                    raise InputError(f"{self.factory} needs a default for its setting {name}")
                kind = float if argument.annotation in (float, "float") else type(argument.default)
                rule = checks.rule_of(argument.annotation) or _PLAIN_RULES.get(kind)
                if rule and argument.default is not None:
                    found[name] = Setting(rule, argument.default, helps.get(name, ""))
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
        family = getattr(plugins.imported_function(name), "family", "stream")
        return _Own(family, name, "your own")  # type: ignore[arg-type]
    checks.require("method", name, METHODS)
    return METHODS[name]


def _helps(docstring: str | None) -> dict[str, str]:
    arguments = (docstring or "").partition("Args:")[2]
    found = re.findall(r"^    (\w+): (.*(?:\n {8}.*)*)", arguments, re.MULTILINE)
    return {name: " ".join(text.split()) for name, text in found}


def _rule(annotation: ast.expr | None) -> checks.Rule | None:
    if isinstance(annotation, ast.Subscript) and ast.unparse(annotation.value) == "Literal":
        return checks.one_of(*ast.literal_eval(annotation.slice))
    name = annotation.id if isinstance(annotation, ast.Name) else ""
    return checks.rule_of(bool if name == "bool" else getattr(checks, name, None))


METHODS = {
    "quantile": Method("stream", "quantile:quantile", "quantile replay (Kim and Saad)"),
    "quantile-plus": Method(
        "stream",
        "quantile_plus:quantile_plus",
        "cljax's own: replay, a risk measure, Muon and weight averaging",
        suggested={"optimizer": "muon", "learning_rate": 0.01},
    ),
    "sgd": Method("stream", "sgd:sgd", "plain training: the lower reference"),
    "joint": Method("stream", "sgd:sgd", "all stages at once: the upper reference", "pooled"),
    "er": Method("stream", "er:er", "experience replay"),
    "der": Method("stream", "der:der", "replay of stored logits"),
    "derpp": Method("stream", "der:derpp", "replay of stored logits and labels"),
    "ewc": Method("stream", "ewc:ewc", "online elastic weight consolidation"),
    "gss": Method("stream", "gss:gss", "replay of examples with unusual gradients"),
    "hal": Method("stream", "hal:hal", "replay with hindsight anchors"),
    "agem": Method("stream", "agem:agem", "gradients kept from opposing the memory's"),
    "er-ace": Method("stream", "er_ace:er_ace", "replay with an asymmetric cross-entropy"),
    "si": Method("stream", "si:si", "synaptic intelligence"),
    "cls-er": Method("stream", "cls_er:cls_er", "replay guided by two weight averages"),
    "vcbml": Method("episodic", "vcbml:vcbml", "a CRP mixture of meta-learners (Zhang et al.)"),
    "vcbml-delta": Method(
        "episodic",
        "vcbml:vcbml",
        "VC-BML with every variance fixed at 1e-5",
        variant={"learn_variance": False, "log_variance": math.log(1e-5)},
    ),
    "vcbml-map": Method(
        "episodic",
        "vcbml:vcbml",
        "VC-BML with point estimates, and the prior as a penalty",
        variant={"learn_variance": False, "weight_samples": 0, "test_samples": 0},
    ),
    "vcbml-nor": Method(
        "episodic", "vcbml:vcbml", "VC-BML with the KL at full weight", variant={"nu": 1.0}
    ),
    "routed": Method("episodic", "routed:routed", "cljax's own: a mixture routed by its inputs"),
    "maml": Method("episodic", "maml:maml", "MAML, trained on through every stage"),
    "tfs": Method("episodic", "tfs:tfs", "MAML, started afresh on each stage"),
    "toe": Method("episodic", "tfs:tfs", "MAML, started afresh on all data so far", "cumulative"),
    "ftml": Method("episodic", "ftml:ftml", "MAML on a memory of past episodes"),
    "dpmm": Method("episodic", "dpmm:dpmm", "a Dirichlet process mixture of starting points"),
    "osml": Method("episodic", "osml:osml", "pathways through a growing set of blocks"),
    "osaka": Method("episodic", "osaka:osaka", "fast weights, and slow ones that learn at shifts"),
    "bomvi": Method("episodic", "bomvi:bomvi", "one Gaussian, held near the last stage's"),
    "anil": Method("episodic", "anil:anil", "MAML that adapts the last layer alone"),
    "reptile": Method(
        "episodic",
        "reptile:reptile",
        "steps towards the adapted weights",
        variant={"inner_steps": 3},
    ),
    "protonet": Method("episodic", "protonet:protonet", "the nearest class mean of the features"),
}
