"""Experience replay."""

from typing import Literal

from cljax import parts
from cljax.checks import Count, checked
from cljax.losses import cross_entropy
from cljax.types import Array, Batch, Learner, Loss, Model, State


@checked
def er(
    model: Model,
    optimizer: parts.Optimizer,
    *,
    memory_size: Count = 500,
    replay_size: Count = 64,
    offer: Literal["always", "once"] = "always",
    means: Literal["one", "two"] = "one",
    loss: Loss = cross_entropy,
) -> Learner:
    """Experience replay: trains on each batch together with a draw from a reservoir.

    For a batch B and a draw R from the memory::

        L = mean over B and R of loss(f(x), y)

    The batch is offered to the reservoir after the step. As in Mammoth, that happens in every
    epoch, so with several epochs the memory can hold copies of one example and miss another,
    even if it has room for all. `offer="once"` prevents that.

    Args:
        memory_size: The examples that the memory holds.
        replay_size: The examples in one draw from the memory.
        offer: Offer an example to the memory in every epoch, which can store copies of it, or
            only when it is first shown.
        means: Take one mean loss over stream and replay, as is standard, or add two means, as
            Kim and Saad's code does.
        loss: The loss of each example. Give another for regression.

    Examples:
        >>> import cljax, jax, optax
        >>> model, batch = cljax.networks.mlp(3, depth=1), cljax.testing.toy_batch()
        >>> learner = cljax.er(model, optax.sgd(0.1), memory_size=20)
        >>> key = jax.random.key(0)
        >>> state, info = jax.jit(learner.step)(key, learner.init(key, batch), batch)
        >>> int(state.memory.size)
        8

    References:
        Chaudhry et al., 2019, "On Tiny Episodic Memories in Continual Learning".
    """

    def objective(state: State, batch: Batch, replay: Batch, new: Array, old: Array) -> Array:
        if means == "two":
            return parts.mean_loss(loss, new, batch) + parts.mean_loss(loss, old, replay)
        return parts.pooled_loss(loss, batch, replay, new, old)

    return parts.replay_learner(model, optimizer, objective, memory_size, replay_size, offer)
