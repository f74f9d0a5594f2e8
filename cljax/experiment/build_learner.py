"""Turns a resolved `Config` into learners."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax

from cljax import networks, plugins, trees
from cljax.checks import InputError
from cljax.data import Stream
from cljax.engine.evaluation import SCORES
from cljax.engine.history import Run
from cljax.experiment.config import Config, flag, is_tunable
from cljax.experiment.problem import Problem, Scaling, standardised
from cljax.methods.registry import METHODS, method_named
from cljax.methods.wrappers import averaged
from cljax.types import Learner, Loss, Model, Score

_OPTIMIZERS: dict[str, Callable[[Any], optax.GradientTransformation]] = {
    "sgd": optax.sgd,
    "adam": optax.adam,
    "adamw": functools.partial(optax.adamw, weight_decay=0.1),
    "muon": optax.contrib.muon,
}


def run_of(config: Config, stream: Stream, seed: int, episode_devices: int = 1) -> Run:
    """A run whose float settings are traced, so that it shares programs with others."""
    for name, value in config.settings.items():
        if isinstance(value, list) and len(value) != len(stream.stages):
            raise InputError(
                f"{flag(name)} has {len(value)} values for {len(stream.stages)} stages: "
                "give one value, or one for each stage"
            )
    problem = Problem.of(config, stream)
    return Run(
        recipes=[recipe_of(config, problem, s, episode_devices) for s in range(len(stream.stages))],
        stream=stream,
        seed=seed,
        score=score_of(config, problem),
        online=config.settings["online"],
    )


def recipe_of(
    config: Config, problem: Problem, stage: int, episode_devices: int = 1
) -> Callable[[], Learner]:
    values, method = config.settings, method_named(config.method)
    averages = bool(np.any(values["average_decay"])) or "average_decay" in config.sweep
    static, traced = {}, {}
    for name in ("learning_rate", *["average_decay"] * averages, *method.settings):
        value = values[name][stage] if isinstance(values[name], list) else values[name]
        # Float32 blurs a level as near 1 as alpha's, and a user's code may branch on a float.
        plain = name == "alpha" or (config.method not in METHODS and name in method.settings)
        if is_tunable(config.method, name) and (not plain or name in config.sweep):
            traced[name] = np.float32(value)
        else:
            static[name] = value
    if "chunk_size" in static and config.method in METHODS:
        # The flag counts for one device, and the factory for all.
        static["chunk_size"] = (static["chunk_size"] or trees.prefers_loops()) * episode_devices
    if loss := _loss(values["loss"], problem.regression):
        if not plugins.takes(method.load(), "loss"):
            other = "er" if config.family == "stream" else "maml"
            raise InputError(f"{config.method} takes no loss, so it only classifies: try {other}")
        static["loss"] = loss
    network = values["model"] or values["network"], values["width"], values["dtype"]
    model = _model(*network, values["augment"], problem.outputs, problem.shape, problem.dtype)
    scalings = problem.input_scaling, problem.target_scaling
    build = _builder(config.method, model, values["optimizer"], tuple(static.items()), scalings)
    return jax.tree_util.Partial(build, **traced)


def score_of(config: Config, problem: Problem) -> Score | None:
    name = config.settings["score"]
    if not problem.regression:
        if name != "auto":
            raise InputError("--score is for regression, and these data have classes")
        return None
    found = SCORES.get("squared_error" if name == "auto" else name) or plugins.imported(name)
    if not isinstance(found, Score):
        raise InputError(f"{name} should be a cljax.Score, not {found!r:.60}")
    return found


def _loss(name: str, regression: bool) -> Loss | None:
    if plugins.is_reference(name):
        return plugins.imported_function(name)
    if name != "auto" and not regression:
        raise InputError(f"--loss {name} is for regression, and these data have classes")
    return SCORES["squared_error" if name == "auto" else name].function if regression else None


@functools.cache
def _model(
    network: str,
    width: int,
    dtype: str,
    augment: bool,
    outputs: int,
    shape: tuple[int, ...],
    kind: str,
) -> Model:
    if len(shape) != 3 and (augment or network.startswith("resnet")):
        raise InputError(f"--augment and the ResNets need images, not inputs of shape {shape}")
    if plugins.is_reference(network):
        factory = plugins.imported_function(network)
        make = functools.partial(factory, outputs)
        if plugins.takes(factory, "input_shape"):
            make = functools.partial(make, input_shape=shape)
        module = (lambda rngs: make(rngs=rngs)) if plugins.takes(factory, "rngs") else make()
        model = networks.as_model(module, jax.numpy.zeros((2, *shape), kind))
    else:
        model = getattr(networks, network)(outputs, width=width, dtype=dtype)
    return networks.with_augmentation(model, networks.crop_and_flip) if augment else model


@functools.cache
def _builder(
    name: str,
    model: Model,
    optimizer: str,
    static: tuple[tuple[str, Any], ...],
    scalings: tuple[Scaling | None, Scaling | None],
) -> Callable[..., Learner]:
    method = method_named(name)
    make = _OPTIMIZERS.get(optimizer) or plugins.imported_function(optimizer)

    def build(learning_rate: Any, **traced: Any) -> Learner:
        decay = None if "average_decay" in method.settings else traced.pop("average_decay", None)
        learner = method.load()(model, make(learning_rate), **dict(static), **traced)
        if not isinstance(learner, Learner):
            raise InputError(f"{name} should return a cljax.Learner, not {learner!r:.60}")
        return standardised(learner if decay is None else averaged(learner, decay=decay), *scalings)

    return build
