"""Continual-MAML, the method of the OSAKA paper."""

from dataclasses import replace
from functools import partial
from typing import Literal

import jax
import jax.numpy as jnp
import optax

from cljax import parts, trees
from cljax.checks import ChunkSize, Natural, Positive, Rates, Real, Speed, Steps, checked
from cljax.losses import cross_entropy
from cljax.types import Array, Episode, Info, Key, Learner, Loss, Model, State, Tree, record


@record
class Pending:
    """The fast weights, and the buffer. The slow weights are the state's `params`.

    Attributes:
        loss, gradient: Their sums over the buffered meta-batches. The slow weights stay still
            between shifts, so these sums can stand for the buffered data.
        buffered, steps: The meta-batches in the buffer, and all so far.
    """

    fast: Tree
    loss: Array
    gradient: Tree
    buffered: Array
    steps: Array


@checked
def osaka(
    model: Model,
    optimizer: parts.Optimizer,
    *,
    threshold: Real = 2.5,
    modulation: Positive = 0.25,
    pretraining: Natural = 50,
    buffer_size: Natural = 50,
    compare: Literal["fast", "slow"] = "fast",
    modulate: Literal["loss", "update"] = "loss",
    inner_rate: Rates = 0.1,
    inner_steps: Steps = 1,
    test_steps: Steps = 3,
    first_order: bool = True,
    transductive: bool = True,
    remat: Speed = False,
    chunk_size: ChunkSize = 0,
    loss: Loss = cross_entropy,
) -> Learner:
    """Continual-MAML: fast weights that keep adapting, and slow ones that learn at shifts.

    The fast weights meet the support sets one by one. There is a shift, and they restart, if::

        loss(fast weights) - loss(fast weights after adapting) > threshold

    At a shift, or when the buffer is full, the slow weights take one MAML step on all that was
    buffered since their last. Its loss L is multiplied by 1 - exp(-modulation * L).

    Unlike in the paper, that step waits for the end of the meta-batch, and uses the episodes' own
    queries. A test episode is a new problem, so it adapts from the slow weights. The other
    arguments are `maml`'s.

    Args:
        threshold: The excess loss that marks a shift, gamma.
        modulation: A slow step is scaled by 1 - exp(-modulation * loss); the paper's lambda.
        pretraining: The first steps, which are plain MAML, as the paper's pre-training is.
        buffer_size: The episodes that fill the buffer; with 0, it never fills.
        compare: Which weights adapt for the test of a shift: the fast ones, as in the authors'
            code, or the slow ones, as in their paper.
        modulate: Scale the loss, as in the authors' code, or the optimiser's update.

    Examples:
        >>> import cljax, jax, optax
        >>> model, episodes = cljax.networks.mlp(3, depth=1), cljax.testing.toy_episodes()
        >>> learner = cljax.osaka(model, optax.sgd(0.1), threshold=1.0)
        >>> key = jax.random.key(0)
        >>> state = learner.init(key, episodes)
        >>> bool((state.extras.fast["head"]["kernel"] == state.params["head"]["kernel"]).all())
        True

    References:
        Caccia et al., 2020, "Online Fast Adaptation and Knowledge Accumulation (OSAKA): a New
        Approach to Continual Learning".
    """
    network = parts.Network(model, loss, transductive)
    inner = parts.InnerLoop(network, inner_rate, inner_steps, test_steps, first_order, remat)

    def init(key: Key, episodes: Episode) -> State:
        state = parts.initial_state(model, optimizer, key, trees.take(episodes.support, 0))
        return replace(state, extras=_emptied(trees.widened(state.params), jnp.int32(0)))

    def track(state: State, fast: Tree, item: Tree) -> tuple[Tree, Array]:
        key, support, real = item
        fresh, _ = inner.adapt(key, state.params, state.model_state, support)
        kept_on, path = inner.adapt(key, fast, state.model_state, support)
        rival = kept_on if compare == "fast" else fresh
        excess = path[0] - network.support_loss(key, rival, state.model_state, support)
        shift = real & (excess > threshold)
        return trees.where(shift, fresh, trees.where(real, kept_on, fast)), shift

    def step(key: Key, state: State, episodes: Episode) -> tuple[State, Info]:
        fast_key, slow_key = jax.random.split(key)
        kept, real = state.extras, parts.is_real(episodes)
        items = trees.keys_for(fast_key, len(real)), episodes.support, real
        fast, shifts = jax.lax.scan(partial(track, state), kept.fast, items)
        data = state.params, state.model_state, episodes
        value, gradient = parts.meta_gradient(slow_key, inner.gradient, *data, chunk_size)
        kept = Pending(
            fast=fast,
            loss=kept.loss + value,
            gradient=optax.tree.add(kept.gradient, gradient),
            buffered=kept.buffered + 1,
            steps=kept.steps + 1,
        )
        mean_loss, gradient = optax.tree.scale(1 / kept.buffered, (kept.loss, kept.gradient))
        early = kept.steps <= pretraining
        share = jnp.where(early, 1, -jnp.expm1(-modulation * mean_loss))
        move = (
            (optax.tree.scale(share, gradient), None) if modulate == "loss" else (gradient, share)
        )
        slow, opt_state = parts.update(optimizer, state.params, state.opt_state, *move)
        full = (buffer_size > 0) & (kept.buffered * len(real) >= buffer_size)
        learnt = replace(state, params=slow, opt_state=opt_state, extras=_emptied(fast, kept.steps))
        state = trees.where(early | full | shifts.any(), learnt, replace(state, extras=kept))
        return state, {"loss": value, "shifts": shifts.sum()}

    return Learner(init=init, step=step, predict=inner.predict)


def _emptied(fast: Tree, steps: Array) -> Pending:
    zero = trees.zeros_like(fast)
    return Pending(
        fast=fast, loss=jnp.float32(0), gradient=zero, buffered=jnp.int32(0), steps=steps
    )
