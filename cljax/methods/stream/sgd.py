"""Plain training, with no defence against forgetting."""

from functools import partial

from cljax.losses import cross_entropy
from cljax.methods.stream import parts
from cljax.types import Batch, Info, Key, Learner, Loss, Model, State


def sgd(model: Model, optimizer: parts.Optimizer, *, loss: Loss = cross_entropy) -> Learner:
    """Descends the mean loss of each batch. Fed every stage at once, this is `joint`."""

    def step(key: Key, state: State, batch: Batch) -> tuple[State, Info]:
        objective = partial(parts.mean_loss, loss, batch=batch)
        state, value, _ = parts.train_on(key, model, optimizer, state, objective, batch)
        return state, {"loss": value}

    return Learner(
        init=partial(parts.init_plain, model, optimizer),
        step=step,
        predict=partial(parts.predict, model),
    )
