"""Gradient episodic memory."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from cljax import buffers, parts, trees
from cljax.checks import Count, Weight, checked
from cljax.losses import cross_entropy
from cljax.types import Array, Batch, Info, Key, Learner, Loss, Model, State

_RIDGE = 1e-3  # The authors' own, which keeps the program strictly convex.
_MOST_SWEEPS = 500


@checked
def gem(
    model: Model,
    optimizer: parts.Optimizer,
    *,
    memory_size: Count = 500,
    margin: Weight = 0.5,
    constraints: Count = 20,
    pass_size: Count = 32,
    loss: Loss = cross_entropy,
) -> Learner:
    """GEM: bends a gradient as little as it can, so that it raises no earlier stage's loss.

    Let g be the batch's gradient, and each row of G the gradient on one earlier stage's whole
    memory. If any entry of G g is negative, it steps along g + G' v, where v solves::

        minimise v' G G' v / 2 + g' G' v  over v >= margin

    Coordinate descent solves that on the device. The paper divides the memory among all stages in
    advance; here the stages so far share it equally.

    Args:
        memory_size: The examples that the memory holds.
        margin: The least weight of each earlier stage's gradient in a step that is bent.
        constraints: The most rows of G, each as large as the network. Further stages share them.
        pass_size: The stored examples in one pass through the network.
        loss: The loss of each example. Give another for regression.

    Examples:
        >>> import cljax, jax, optax
        >>> model, batch = cljax.networks.mlp(3, depth=1), cljax.testing.toy_batch()
        >>> learner = cljax.gem(model, optax.sgd(0.1), memory_size=10)
        >>> key = jax.random.key(0)
        >>> state = learner.init(key, batch)
        >>> sample = cljax.testing.toy_batch(shape=(2, 8))  # Two batches of each stage.
        >>> for stage in range(2):
        ...     state, info = jax.jit(learner.end_stage)(key, state, sample)
        >>> state.memory.data["stage"].tolist()
        [0, 0, 0, 0, 0, 1, 1, 1, 1, 1]

    References:
        Lopez-Paz and Ranzato, 2017, "Gradient Episodic Memory for Continual Learning".
    """

    def init(key: Key, batch: Batch) -> State:
        example = trees.take(parts.examples_of(batch), 0) | {"stage": jnp.int32(0)}
        memory = buffers.empty(example, capacity=memory_size, removable=True)
        state = parts.initial_state(model, optimizer, key, batch)
        return replace(state, memory=memory, extras={"stages": jnp.int32(0)})

    def memory_gradients(key: Key, state: State, like: Array, count: Array) -> Array:
        stored = parts.stored_examples(state.memory)
        rows = jnp.where(stored.mask, state.memory.data["stage"] % constraints, constraints)
        slots, edges = (
            jnp.argsort(rows),
            jnp.searchsorted(jnp.sort(rows), jnp.arange(constraints + 1)),
        )

        def fill(row: Array, matrix: Array) -> Array:
            size = edges[row + 1] - edges[row]

            def add(turn: Array, total: Array) -> Array:
                places = turn * pass_size + jnp.arange(pass_size)
                some = replace(trees.take(stored, slots[edges[row] + places]), mask=places < size)
                own_key = jax.random.fold_in(key, edges[row] + places[0])
                gradient = parts.mean_gradient(own_key, model, state, loss, some)[1]
                return total + some.mask.sum() / size * ravel_pytree(trees.widened(gradient))[0]

            mean = jax.lax.fori_loop(0, -(-size // pass_size), add, jnp.zeros_like(like))
            return matrix.at[row].set(mean)

        return jax.lax.fori_loop(0, count, fill, jnp.zeros((constraints, len(like)), like.dtype))

    def step(key: Key, state: State, batch: Batch) -> tuple[State, Info]:
        model_key, memory_key = jax.random.split(key)
        value, gradient, model_state = parts.mean_gradient(model_key, model, state, loss, batch)
        flat, unravel = ravel_pytree(trees.widened(gradient))
        count = jnp.minimum(state.extras["stages"], constraints)
        rows = memory_gradients(memory_key, state, flat, count)
        products = trees.exact_product(rows, flat)

        def bent() -> Array:
            weights = _dual(trees.exact_product(rows, rows.T), products, margin, count)
            return flat + trees.exact_product(weights, rows)

        conflicts = (products < 0).any()
        gradient = unravel(jax.lax.cond(conflicts, bent, lambda: flat))
        state = parts.descend(optimizer, state, gradient, model_state=model_state)
        return state, {"loss": value, "projected": conflicts.astype(jnp.float32)}

    def end_stage(key: Key, state: State, sample: Batch) -> tuple[State, Info]:
        stage, batch = state.extras["stages"], parts.flattened(sample)
        share = jnp.maximum(memory_size // (stage + 1), 1)
        examples = parts.examples_of(batch, stage=jnp.full(batch.mask.shape, stage))
        first = batch.mask & (jnp.cumsum(batch.mask) <= share)
        memory = buffers.append(buffers.trim(state.memory, share, by="stage"), examples, first)
        return replace(state, memory=memory, extras={"stages": stage + 1}), {}

    predict = partial(parts.predict, model)
    return Learner(
        init=init,
        step=step,
        predict=predict,
        end_stage=end_stage,
        hook_size=memory_size,
        hook_padding=True,
    )


def _dual(gram: Array, products: Array, margin: float, count: Array) -> Array:
    """The v >= margin that minimises v' gram v / 2 + products' v in its first `count` entries."""
    gram = gram + _RIDGE * jnp.eye(len(gram))

    def best(row: Array, v: Array) -> Array:
        slope = (gram[row] * v).sum() + products[row]
        return v.at[row].set(jnp.maximum(v[row] - slope / gram[row, row], margin))

    def sweep(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        return carry[0] + 1, jax.lax.fori_loop(0, count, best, carry[1]), carry[1]

    def moving(carry: tuple[Array, Array, Array]) -> Array:
        sweeps, v, before = carry
        return (sweeps < _MOST_SWEEPS) & (jnp.abs(v - before).max() > 1e-6 * v.max())

    start = jnp.full_like(products, margin)
    return jax.lax.while_loop(moving, sweep, (jnp.int32(0), start, start + jnp.inf))[1]
