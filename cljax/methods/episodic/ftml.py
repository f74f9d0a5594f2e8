"""Follow the meta leader."""

from dataclasses import replace

import jax
import jax.numpy as jnp

from cljax import buffers, parts, trees
from cljax.checks import ChunkSize, Count, Rates, Speed, Steps, checked
from cljax.losses import cross_entropy
from cljax.types import Episode, Info, Key, Learner, Loss, Model, State


@checked
def ftml(
    model: Model,
    optimizer: parts.Optimizer,
    *,
    memory_size: Count = 1000,
    inner_rate: Rates = 0.1,
    inner_steps: Steps = 1,
    test_steps: Steps = 3,
    first_order: bool = False,
    transductive: bool = True,
    remat: Speed = False,
    chunk_size: ChunkSize = 0,
    loss: Loss = cross_entropy,
) -> Learner:
    """Follow the meta leader: `maml` on episodes that are drawn uniformly from all so far.

    New episodes enter the memory first, and a meta-batch of the same size is then drawn::

        L = mean over episodes drawn from the memory of maml's loss

    The paper keeps every episode, and takes many steps for each new one. This keeps a reservoir,
    and takes one step for each meta-batch. The other arguments are `maml`'s.

    Args:
        memory_size: The episodes kept.

    Examples:
        >>> import cljax, jax, optax
        >>> model, episodes = cljax.networks.mlp(3, depth=1), cljax.testing.toy_episodes()
        >>> learner = cljax.ftml(model, optax.sgd(0.1), memory_size=20)
        >>> key = jax.random.key(0)
        >>> state = learner.init(key, episodes)
        >>> state.memory.data.support.x.shape  # The memory holds whole episodes.
        (20, 6, 4)

    References:
        Finn et al., 2019, "Online Meta-Learning".
    """
    network = parts.Network(model, loss, transductive)
    inner = parts.InnerLoop(network, inner_rate, inner_steps, test_steps, first_order, remat)
    base = parts.meta_learner(model, optimizer, inner.gradient, inner.predict, chunk_size)

    def init(key: Key, episodes: Episode) -> State:
        memory = buffers.empty(trees.take(episodes, 0), capacity=memory_size)
        return replace(base.init(key, episodes), memory=memory)

    def step(key: Key, state: State, episodes: Episode) -> tuple[State, Info]:
        add_key, draw_key, key = jax.random.split(key, 3)
        real = parts.is_real(episodes)
        memory = buffers.reservoir_add(add_key, state.memory, episodes, real)
        drawn, held = buffers.sample(draw_key, memory, size=len(real))
        wanted = held & (jnp.arange(len(real)) < real.sum())
        return base.step(key, replace(state, memory=memory), parts.only(drawn, wanted))

    return replace(base, init=init, step=step)
