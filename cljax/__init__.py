"""Continual learning and continual meta-learning in JAX.

Names are imported on first use, so that the command line answers before JAX has loaded.
"""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from cljax import (
        adaptation,
        bounds,
        buffers,
        crp,
        data,
        gaussian,
        losses,
        metrics,
        networks,
        risk,
        testing,
        uncertainty,
    )
    from cljax.checks import InputError
    from cljax.experiment.trained import Answer, Trained, load_run
    from cljax.methods.averaging import averaged
    from cljax.methods.episodic.anil import anil
    from cljax.methods.episodic.bomvi import bomvi
    from cljax.methods.episodic.dpmm import dpmm
    from cljax.methods.episodic.ftml import ftml
    from cljax.methods.episodic.maml import maml
    from cljax.methods.episodic.osaka import osaka
    from cljax.methods.episodic.osml import osml
    from cljax.methods.episodic.protonet import protonet
    from cljax.methods.episodic.reptile import reptile
    from cljax.methods.episodic.routed import routed
    from cljax.methods.episodic.tfs import tfs
    from cljax.methods.episodic.vcbml import vcbml
    from cljax.methods.stream.agem import agem
    from cljax.methods.stream.cls_er import cls_er
    from cljax.methods.stream.der import der, derpp
    from cljax.methods.stream.er import er
    from cljax.methods.stream.er_ace import er_ace
    from cljax.methods.stream.ewc import ewc
    from cljax.methods.stream.gss import gss
    from cljax.methods.stream.hal import hal
    from cljax.methods.stream.quantile import quantile
    from cljax.methods.stream.quantile_plus import quantile_plus
    from cljax.methods.stream.sgd import sgd
    from cljax.methods.stream.si import si
    from cljax.plugins import method
    from cljax.running import NonFiniteLoss, Result, run
    from cljax.types import Batch, Episode, Learner, Mode, Model, Prediction, Score, State

__all__ = [
    "Answer",
    "Batch",
    "Episode",
    "InputError",
    "Learner",
    "Mode",
    "Model",
    "NonFiniteLoss",
    "Prediction",
    "Result",
    "Score",
    "State",
    "Trained",
    "adaptation",
    "agem",
    "anil",
    "averaged",
    "bomvi",
    "bounds",
    "buffers",
    "cls_er",
    "crp",
    "data",
    "der",
    "derpp",
    "dpmm",
    "er",
    "er_ace",
    "ewc",
    "ftml",
    "gaussian",
    "gss",
    "hal",
    "load_run",
    "losses",
    "maml",
    "method",
    "metrics",
    "networks",
    "osaka",
    "osml",
    "protonet",
    "quantile",
    "quantile_plus",
    "reptile",
    "risk",
    "routed",
    "run",
    "sgd",
    "si",
    "testing",
    "tfs",
    "uncertainty",
    "vcbml",
]

_HOMES = {
    "InputError": "checks",
    "averaged": "methods.averaging",
    "method": "plugins",
    **dict.fromkeys(("NonFiniteLoss", "Result", "run"), "running"),
    **dict.fromkeys(("Answer", "Trained", "load_run"), "experiment.trained"),
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'cljax' has no attribute {name!r}")
    from cljax.methods.registry import METHODS

    if entry := METHODS.get(name.replace("_", "-")):
        return entry.load()
    if name in _HOMES or name[0].isupper():
        return getattr(importlib.import_module(f"cljax.{_HOMES.get(name, 'types')}"), name)
    return importlib.import_module(f"cljax.{name}")


def __dir__() -> list[str]:
    return __all__
