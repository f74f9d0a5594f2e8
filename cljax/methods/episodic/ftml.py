"""Follow the meta leader."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import optax

from cljax import buffers, trees
from cljax.checks import ChunkSize, Count, Positive, Speed, Steps, checked
from cljax.losses import cross_entropy
from cljax.methods.episodic import parts
from cljax.methods.episodic.maml import maml
from cljax.types import Episode, Info, Key, Learner, Loss, Model, State


@checked
def ftml(
    model: Model,
    optimizer: optax.GradientTransformation,
    *,
    memory_size: Count = 1000,
    inner_rate: Positive = 0.1,
    inner_steps: Steps = 1,
    test_steps: Steps = 3,
    first_order: bool = False,
    transductive: bool = True,
    remat: Speed = False,
    chunk_size: ChunkSize = 0,
    loss: Loss = cross_entropy,
) -> Learner:
    """MAML on episodes drawn uniformly from all so far (Finn et al., 2019).

    The paper keeps every episode, and takes many steps for each new one. This keeps a reservoir,
    and takes one step for each meta-batch. The other arguments are `maml`'s.

    Args:
        memory_size: The episodes kept.
    """
    base = maml(
        model,
        optimizer,
        inner_rate=inner_rate,
        inner_steps=inner_steps,
        test_steps=test_steps,
        first_order=first_order,
        transductive=transductive,
        remat=remat,
        chunk_size=chunk_size,
        loss=loss,
    )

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
