"""Continual-MAML, the method of the OSAKA paper."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import optax

from cljax import trees
from cljax.checks import ChunkSize, Natural, Positive, Real, Speed, Steps, checked
from cljax.losses import cross_entropy
from cljax.methods.episodic import parts
from cljax.methods.episodic.point import InnerLoop
from cljax.types import Array, Episode, Info, Key, Learner, Loss, Model, State, Tree, record


@record
class Pending:
    """The fast weights, and the buffer. The slow weights are the state's `params`.

    Attributes:
        loss, gradient: Their sums over the buffered meta-batches. The slow weights stay still
            between shifts, so these say all that the buffered data would.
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
    optimizer: optax.GradientTransformation,
    *,
    threshold: Real = 2.5,
    modulation: Positive = 0.25,
    pretraining: Natural = 50,
    inner_rate: Positive = 0.1,
    inner_steps: Steps = 1,
    test_steps: Steps = 3,
    first_order: bool = True,
    transductive: bool = True,
    remat: Speed = False,
    chunk_size: ChunkSize = 0,
    loss: Loss = cross_entropy,
) -> Learner:
    """Fast weights that keep adapting, and slow ones that learn at shifts (Caccia et al., 2020).

    The fast weights meet the support sets one by one. Where their loss exceeds that of freshly
    adapted slow weights by `threshold`, there is a shift, and they restart. The slow weights then
    take one MAML step on all buffered since their last. Unlike in the paper, that step waits for
    the end of the meta-batch, and uses the episodes' own queries. A test episode is a new
    problem, so it adapts from the slow weights. The other arguments are `maml`'s.

    Args:
        threshold: The excess loss that marks a shift, gamma.
        modulation: A slow step is scaled by 1 - exp(-modulation * loss); the paper's lambda.
        pretraining: The first steps, which are plain MAML, as the paper's pre-training is.
    """
    inner = InnerLoop(
        network=parts.Network(model, loss, transductive, stochastic=True),
        rate=inner_rate,
        steps=inner_steps,
        test_steps=test_steps,
        first_order=first_order,
        remat=remat,
    )

    def emptied(fast: Tree, steps: Array) -> Pending:
        zero = trees.zeros_like(fast)
        return Pending(
            fast=fast, loss=jnp.float32(0), gradient=zero, buffered=jnp.int32(0), steps=steps
        )

    def init(key: Key, episodes: Episode) -> State:
        state = parts.starter(model, optimizer)(key, episodes)
        return replace(state, extras=emptied(state.params, jnp.int32(0)))

    def step(key: Key, state: State, episodes: Episode) -> tuple[State, Info]:
        def follow(fast: Tree, item: Tree) -> tuple[Tree, Array]:
            key, support, real = item
            fresh, _ = inner.adapt(key, state.params, state.model_state, support)
            kept_on, path = inner.adapt(key, fast, state.model_state, support)
            excess = path[0] - inner.network.support_loss(key, fresh, state.model_state, support)
            shift = real & (excess > threshold)
            return trees.where(shift, fresh, trees.where(real, kept_on, fast)), shift

        fast_key, slow_key = jax.random.split(key)
        kept: Pending = state.extras
        items = (
            trees.keys_for(fast_key, trees.length(episodes)),
            episodes.support,
            parts.is_real(episodes),
        )
        fast, shifts = jax.lax.scan(follow, kept.fast, items)
        value, gradient = inner.meta_gradient(
            slow_key, state.params, state.model_state, episodes, chunk_size
        )
        kept = Pending(
            fast=fast,
            loss=kept.loss + value,
            gradient=optax.tree.add(kept.gradient, gradient),
            buffered=kept.buffered + 1,
            steps=kept.steps + 1,
        )
        mean_loss, gradient = optax.tree.scale(1 / kept.buffered, (kept.loss, kept.gradient))
        updates, opt_state = optimizer.update(gradient, state.opt_state, state.params)
        early = kept.steps <= pretraining
        # Adam would cancel a factor on the gradient, so the modulation scales the update.
        weight = jnp.where(early, 1, -jnp.expm1(-modulation * mean_loss))
        slow = optax.tree.add_scale(state.params, weight, updates)
        learnt = replace(state, params=slow, opt_state=opt_state, extras=emptied(fast, kept.steps))
        state = trees.where(early | shifts.any(), learnt, replace(state, extras=kept))
        return state, {"loss": value, "shifts": shifts.sum()}

    return Learner(init=init, step=step, predict=inner.predict)
