"""Dark experience replay, with and without labels."""

from dataclasses import replace
from functools import partial

import jax

from cljax import buffers, trees
from cljax.checks import Count, Weight, checked
from cljax.losses import cross_entropy, squared_error
from cljax.methods.stream import parts
from cljax.types import Array, Batch, Info, Key, Learner, Loss, Model, Scalar, State


@checked
def der(
    model: Model,
    optimizer: parts.Optimizer,
    *,
    memory_size: Count = 500,
    replay_size: Count = 64,
    logit_weight: Weight = 0.5,
    loss: Loss = cross_entropy,
) -> Learner:
    """Holds replayed examples to the logits that they had on arrival (Buzzega et al., 2020).

    Args:
        memory_size: The examples that the memory holds.
        replay_size: The examples in one draw from the memory.
        logit_weight: The weight of the mean squared error on a draw's logits.
    """
    return _learner(model, optimizer, memory_size, replay_size, logit_weight, None, loss)


@checked
def derpp(
    model: Model,
    optimizer: parts.Optimizer,
    *,
    memory_size: Count = 500,
    replay_size: Count = 64,
    logit_weight: Weight = 0.5,
    label_weight: Weight = 0.5,
    loss: Loss = cross_entropy,
) -> Learner:
    """DER++: `der`, and the ordinary loss on a second, independent draw.

    Args:
        memory_size: The examples that the memory holds.
        replay_size: The examples in one draw from the memory.
        logit_weight: The weight of the mean squared error on the first draw's logits.
        label_weight: The weight of the loss on the second draw's labels.
    """
    return _learner(model, optimizer, memory_size, replay_size, logit_weight, label_weight, loss)


def _learner(
    model: Model,
    optimizer: parts.Optimizer,
    memory_size: int,
    replay_size: int,
    logit_weight: Scalar,
    label_weight: Scalar | None,
    loss: Loss,
) -> Learner:
    def step(key: Key, state: State, batch: Batch) -> tuple[State, Info]:
        draw_key, model_key, store_key = jax.random.split(key, 3)
        draws = 1 if label_weight is None else 2
        drawn, mask = buffers.sample(draw_key, state.memory, size=replay_size, draws=draws)
        replay = Batch(x=drawn["x"], y=drawn["y"], mask=mask)
        first, second = slice(replay_size), slice(replay_size, None)
        dark = trees.take(replace(replay, y=drawn["logits"]), first)

        def objective(new: Array, old: Array) -> Array:
            value = parts.mean_loss(loss, new, batch)
            value += logit_weight * parts.mean_loss(squared_error, old[first], dark)
            if label_weight is None:
                return value
            labelled = trees.take(replay, second)
            return value + label_weight * parts.mean_loss(loss, old[second], labelled)

        state, value, (logits, _) = parts.train_on(
            model_key, model, optimizer, state, objective, batch, replay
        )
        return parts.remember(store_key, state, batch, value, logits=logits), {"loss": value}

    init = partial(parts.init_with_logits, model, optimizer, memory_size)
    return Learner(init=init, step=step, predict=partial(parts.predict, model))
