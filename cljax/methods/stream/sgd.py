"""Plain training, with no defence against forgetting."""

from functools import partial

from cljax import parts
from cljax.losses import cross_entropy
from cljax.types import Batch, Info, Key, Learner, Loss, Model, State


def sgd(model: Model, optimizer: parts.Optimizer, *, loss: Loss = cross_entropy) -> Learner:
    """Descends the mean loss of each batch, and does nothing to prevent forgetting.

    For a network f and a batch of N examples::

        L = 1/N sum_i loss(f(x_i), y_i)

    It is the lower reference for other methods. Given every stage at once, it is `joint`, the
    upper reference.

    Args:
        loss: The loss of each example. Give another for regression.

    Examples:
        >>> import cljax, jax, optax
        >>> model, batch = cljax.networks.mlp(3, depth=1), cljax.testing.toy_batch()
        >>> learner = cljax.sgd(model, optax.sgd(0.1))
        >>> key = jax.random.key(0)
        >>> state, info = jax.jit(learner.step)(key, learner.init(key, batch), batch)
        >>> sorted(info), state.memory
        (['loss'], None)
    """

    def step(key: Key, state: State, batch: Batch) -> tuple[State, Info]:
        objective = partial(parts.mean_loss, loss, batch=batch)
        state, value, _ = parts.train_on(key, model, optimizer, state, objective, batch)
        return state, {"loss": value}

    init = partial(parts.initial_state, model, optimizer)
    return Learner(init=init, step=step, predict=partial(parts.predict, model))
