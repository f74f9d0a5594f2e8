"""A gradient step, from the first state to a prediction. Stream methods are built from these."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import optax

from cljax import trees
from cljax.checks import InputError
from cljax.losses import masked_mean
from cljax.types import (
    EVALUATE,
    TRAIN,
    Array,
    Batch,
    Info,
    Key,
    Learner,
    Loss,
    Model,
    Prediction,
    Scalar,
    State,
    Tree,
)

Optimizer: TypeAlias = optax.GradientTransformation

_AT_ONCE = 64


class Algorithm(SimpleNamespace):
    """A base for a method that is too long for one function.

    A subclass defines `init`, `step`, `predict` and any hooks, and reads its settings as
    attributes. Its factory ends with `return Subclass(**locals()).learner()`.
    """

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)

    def learner(self, **more: Any) -> Learner:
        """The `Learner` of the functions that the subclass defines, and of `more` fields."""
        names = ("init", "step", "predict", "begin_stage", "end_stage")
        return Learner(**{n: getattr(self, n) for n in names if hasattr(self, n)}, **more)


def initial_state(model: Model, optimizer: Optimizer, key: Key, batch: Batch) -> State:
    """A new network and its optimiser's state. With its first two arguments bound, an `init`."""
    params, model_state = model.init(key, batch.x)
    return State(params=params, model_state=model_state, opt_state=optimizer.init(params))


def update(
    optimizer: Optimizer, params: Tree, opt_state: Tree, gradient: Tree, share: Array | None = None
) -> tuple[Tree, Tree]:
    """The parameters and the optimiser's state after one step, each in the dtypes that it had.

    Args:
        share: A factor on the update. Adam would cancel a factor on the gradient.
    """
    updates, new_state = optimizer.update(trees.cast_like(gradient, params), opt_state, params)
    if share is not None:
        updates = optax.tree.scale(share, updates)
    return optax.apply_updates(params, updates), trees.cast_like(new_state, opt_state)


def descend(optimizer: Optimizer, state: State, gradient: Tree, **changes: Any) -> State:
    """One optimiser step, with any other `changes` to the state."""
    params, opt_state = update(optimizer, state.params, state.opt_state, gradient)
    return replace(state, params=params, opt_state=opt_state, **changes)


def with_extras(state: State, **changes: Any) -> State:
    """The state with some entries of its `extras`, which is a dict, added or replaced."""
    return replace(state, extras=state.extras | changes)


def joined(*batches: Batch) -> Batch:
    """One batch of several, so that a step makes a single pass through the network."""
    return trees.concatenate(*(Batch(x=each.x, y=each.y, mask=each.mask) for each in batches))


def flattened(sample: Batch) -> Batch:
    """A hook's stack of batches as one batch."""
    return jax.tree.map(lambda leaf: jax.lax.collapse(leaf, 0, 2), sample)


def classes_in(batch: Batch, classes: int) -> Array:
    """Whether each class is in the batch [classes]."""
    return jnp.zeros(classes, bool).at[batch.y].max(batch.mask)


def mean_loss(loss: Loss, outputs: Array, batch: Batch) -> Array:
    """The mean of `loss` over the batch, without its padding."""
    return masked_mean(loss(outputs, batch.y), batch.mask)


def loss_and_gradient(
    key: Key, model: Model, state: State, objective: Callable[..., Array], *batches: Batch
) -> tuple[Array, Tree, Tree, list[Array]]:
    """Differentiates `objective`, a function of the outputs on each of `batches`.

    Returns:
        Its value and gradient, the new model state, and those outputs.
    """
    together = joined(*batches)

    def forward(params: Tree) -> tuple[Array, tuple[Tree, list[Array]]]:
        outputs, model_state = model.apply(
            key, params, state.model_state, together.x, mode=TRAIN, mask=together.mask
        )
        each = list(jax.lax.split(outputs, [len(batch.mask) for batch in batches]))
        return objective(*each), (model_state, each)

    (value, rest), gradient = jax.value_and_grad(forward, has_aux=True)(state.params)
    return value, gradient, *rest


def mean_gradient(
    key: Key, model: Model, state: State, loss: Loss, batch: Batch
) -> tuple[Array, Tree, Tree]:
    """The batch's mean loss, its gradient, and the new model state."""
    return loss_and_gradient(key, model, state, partial(mean_loss, loss, batch=batch), batch)[:3]


def train_on(
    key: Key,
    model: Model,
    optimizer: Optimizer,
    state: State,
    objective: Callable[..., Array],
    *batches: Batch,
) -> tuple[State, Array, list[Array]]:
    """One optimiser step on `objective`, a function of the outputs on each of `batches`.

    Returns:
        The new state, and the objective's value and those outputs from before the step.
    """
    value, gradient, model_state, each = loss_and_gradient(key, model, state, objective, *batches)
    return descend(optimizer, state, gradient, model_state=model_state), value, each


def penalised(value: Array, gradient: Tree, state: State, strength: Scalar) -> tuple[Array, Tree]:
    """Adds strength * sum(importance * (params - anchor)^2) to a loss and its gradient.

    The state's `extras` is a dict with an "anchor" and an "importance" for each parameter.
    """
    kept = state.extras["anchor"], state.extras["importance"]

    def penalty(params: Tree) -> Array:
        return strength * trees.total(jax.tree.map(lambda p, a, f: f * (p - a) ** 2, params, *kept))

    extra, pull = jax.value_and_grad(penalty)(trees.widened(state.params))
    return value + extra, optax.tree.add(gradient, pull)


def penalised_step(
    model: Model,
    optimizer: Optimizer,
    loss: Loss,
    strength: Scalar,
    key: Key,
    state: State,
    batch: Batch,
) -> tuple[State, Info]:
    """A step on the batch's mean loss, `penalised`. With four arguments bound, a `step`."""
    value, gradient, model_state = mean_gradient(key, model, state, loss, batch)
    value, gradient = penalised(value, gradient, state, strength)
    return descend(optimizer, state, gradient, model_state=model_state), {"loss": value}


def outputs_of(key: Key, model: Model, state: State, params: Tree, x: Array) -> Array:
    """The outputs under `params`, with no dropout and with running statistics."""
    mask = jnp.ones(len(x), bool)
    return model.apply(key, params, state.model_state, x, mode=EVALUATE, mask=mask)[0]


def outputs_in_chunks(key: Key, model: Model, state: State, x: Array) -> Array:
    """`outputs_of` for more inputs than fit through the network at once."""
    size = min(_AT_ONCE, len(x))
    rows = (jnp.arange(-(-len(x) // size) * size) % len(x)).reshape(-1, size)
    found = jax.lax.map(lambda own: outputs_of(key, model, state, state.params, x[own]), rows)
    return jax.lax.collapse(found, 0, 2)[: len(x)]


def zero_outputs(model: Model, state: State, x: Array) -> Array:
    """Zeros shaped like the outputs on `x`. The network is traced, but does not run."""
    forward = partial(outputs_of, jax.random.key(0), model, state, state.params)
    return trees.zeros_like(jax.eval_shape(forward, x))


def body_of(model: Model, method: str) -> Model:
    """The model without its last layer. If it has no `features`, the error names `method`."""
    if model.features is None:
        raise InputError(f"{method} needs a model with features: give from_linen its `head`")
    return replace(model, apply=model.features)


def with_own_weights(model: Model, init_own: Callable[[Key, int], Tree]) -> Model:
    """A model whose `params` are its "network" and a method's "own", so that both train together.

    Args:
        init_own: (key, the length of the model's features) -> the method's own weights.
    """

    def inside(apply: Any) -> Any:
        return lambda key, params, *rest, **more: apply(key, params["network"], *rest, **more)

    def init(key: Key, x: Array) -> tuple[Tree, Tree]:
        params, model_state = model.init(key, x)
        state = State(params=params, model_state=model_state, opt_state=None)
        size = zero_outputs(body_of(model, "this method"), state, x).shape[1]
        return {"network": params, "own": init_own(jax.random.fold_in(key, 1), size)}, model_state

    features = model.features and inside(model.features)
    return Model(init=init, apply=inside(model.apply), features=features)


def head_of(model: Model, params: Tree, method: str) -> Tree:
    """The last layer's "kernel" and any "bias". If it is not dense, the error names `method`."""
    for name in model.head or ():
        params = params[name]
    if not (isinstance(params, Mapping) and {"kernel"} <= set(params) <= {"kernel", "bias"}):
        raise InputError(f"{method} needs a dense last layer, and the one at {model.head} is not")
    return params


def with_head(model: Model, params: Tree, head: Tree) -> Tree:
    """The parameters with another last layer."""
    if not model.head:
        return head
    inside = with_head(replace(model, head=model.head[1:]), params[model.head[0]], head)
    return {**params, model.head[0]: inside}


def predict(
    model: Model, key: Key, state: State, x: Array, *, support: Batch | None = None
) -> Prediction:
    """The network's own outputs. With its first argument bound, a stream method's `predict`."""
    if support is not None:
        raise TypeError("a stream method does not adapt, so it takes no support set")
    outputs = outputs_of(key, model, state, state.params, x)
    return Prediction(outputs=outputs[None], weights=jnp.ones(1))
