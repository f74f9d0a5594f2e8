"""Arithmetic on pytrees, and loops over their leading axis."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from cljax.checks import InputError
from cljax.frozen import is_frozen
from cljax.types import Array, Key, Tree

TURNS = "turns"
"""The axis of devices that all run one program, and share out only its `sum_over_devices`."""
_MOST_UNROLLED = 8


def take(tree: Tree, index: Array | int | slice) -> Tree:
    return jax.tree.map(lambda leaf: leaf[index], tree)


def put(tree: Tree, index: Array | int, value: Tree) -> Tree:
    return jax.tree.map(lambda leaf, new: leaf.at[index].set(new), tree, value)


def concatenate(*trees: Tree) -> Tree:
    return jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *trees)


def where(condition: Array, chosen: Tree, otherwise: Tree) -> Tree:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), chosen, otherwise)


def widened(tree: Tree) -> Tree:
    """A copy whose floats are at least float32, so that small changes to it add up.

    Frozen weights are neither copied nor widened.
    """

    def widen(leaf: Tree) -> Tree:
        if is_frozen(leaf):
            return leaf
        leaf = jnp.array(leaf)
        is_narrow = jnp.issubdtype(leaf.dtype, jnp.floating) and leaf.dtype.itemsize < 4
        return leaf.astype(jnp.float32) if is_narrow else leaf

    return jax.tree.map(widen, tree, is_leaf=is_frozen)


def cast_like(tree: Tree, like: Tree) -> Tree:
    """`tree` in the dtypes of `like`. This undoes `widened`."""

    def cast(leaf: Array, other: Array) -> Array:
        dtype = getattr(other, "dtype", None)
        return leaf if dtype is None or leaf.dtype == dtype else leaf.astype(dtype)

    return jax.tree.map(cast, tree, like)


def total(tree: Tree) -> Array:
    return sum((jnp.sum(leaf) for leaf in jax.tree.leaves(widened(tree))), jnp.zeros(()))


def dot(a: Tree, b: Tree) -> Array:
    return total(jax.tree.map(jnp.multiply, widened(a), b))


def exact_product(left: Array, right: Array | np.ndarray) -> Array:
    """A matrix product in full float32, which accelerators would otherwise round."""
    return jnp.matmul(left, right, precision="highest")


def combination(weights: Array, stacked: Tree) -> Tree:
    """The weighted sum along each leaf's leading axis, in full float32."""
    return jax.tree.map(lambda leaf: jnp.tensordot(weights, leaf, 1, precision="highest"), stacked)


def for_each_leaf(name: str, prefix: Tree, params: Tree) -> Tree:
    """A setting's value for each leaf of `params`, from one value or one for each of its parts."""
    try:
        return jax.tree.broadcast(prefix, params)
    except ValueError as error:
        layers = f": {', '.join(params)}" if isinstance(params, dict) else ""
        raise InputError(f"{name} must be one number, or one for each layer{layers}") from error


def zeros_like(tree: Tree) -> Tree:
    return jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), tree)


def length(tree: Tree) -> int:
    return jax.tree.leaves(tree)[0].shape[0]


def keys_for(key: Key, count: int) -> Key:
    """One key an item. Item i's key does not depend on `count`, so padding changes nothing."""
    return jax.vmap(jax.random.fold_in, (None, 0))(key, jnp.arange(count))


def prefers_loops() -> bool:
    """Whether a loop beats `vmap`: on a CPU it does, and it lets `cond` skip work."""
    return jax.default_backend() == "cpu"


def sum_over(function: Callable[[Tree], Tree], items: Tree, chunk_size: int) -> Tree:
    """Sums `function` over the leading axis of `items`, `chunk_size` items at a time.

    Memory is that of one chunk. A `chunk_size` of 0 means one item on a CPU, and all elsewhere.
    Floats are summed in at least float32.
    """
    count = length(items)
    size = min(chunk_size or (1 if prefers_loops() else count), count)
    rounds = -(-count // size)

    def in_rounds(leaf: Array) -> Array:
        # The chunk is the major axis, so that an axis spread over devices stays spread.
        if rounds * size > count:
            leaf = leaf[jnp.arange(rounds * size) % count]
        return leaf.reshape(size, rounds, *leaf.shape[1:]).swapaxes(0, 1)

    @jax.jit  # So that `eval_shape` and `scan` share one trace.
    def chunk_sum(chunk: Tree, real: Array) -> Tree:
        if size == 1:
            return widened(function(take(chunk, 0)))
        values = widened(jax.vmap(function)(chunk))
        values = jax.vmap(lambda r, v: where(r, v, zeros_like(v)))(real, values)
        return jax.tree.map(lambda leaf: leaf.sum(0), values)

    real = (jnp.arange(rounds * size) < count).reshape(size, rounds).T
    chunks = jax.tree.map(in_rounds, items), real
    if rounds == 1:
        return chunk_sum(*take(chunks, 0))
    zero = zeros_like(jax.eval_shape(chunk_sum, *take(chunks, 0)))
    return jax.lax.scan(
        lambda so_far, chunk: (jax.tree.map(jnp.add, so_far, chunk_sum(*chunk)), None), zero, chunks
    )[0]


def sum_over_devices(function: Callable[[Tree], Tree], items: Tree, chunk_size: int) -> Tree:
    """`sum_over`, where each device along `TURNS`, if there are any, takes its share of the items.

    Each has a loop of its own, so a `cond` still skips work. There the sum must not be
    differentiated, and `function` must not call this again.
    """
    mesh, count = jax.sharding.get_abstract_mesh(), length(items)
    if TURNS not in mesh.manual_axes:
        return sum_over(function, items, chunk_size)

    def one(index: Array) -> Tree:
        value = function(take(items, index % count))
        return where(index < count, value, zeros_like(value)) if count % mesh.size else value

    own = jax.lax.axis_index(TURNS) + jnp.arange(0, count, mesh.size)
    return jax.lax.psum(sum_over(one, own, chunk_size), TURNS)


def map_over(
    function: Callable[[Tree], Tree],
    items: Tree,
    *,
    vectorize: bool,
    active: Array | None = None,
    unroll: bool = False,
) -> Tree:
    """Maps `function` over a leading axis, by `vmap` or by a loop.

    Items that are not `active` give zeros, and the loop does no work for them. With
    `unroll`, a short loop is written out: it compiles slower, but a derivative through it need not
    stack what each turn saved.
    """
    function = jax.jit(function)

    def one(item: Tree, on: Array | None) -> Tree:
        if on is None:
            return function(item)
        zero = zeros_like(jax.eval_shape(function, item))
        if vectorize:
            return where(on, function(item), zero)
        return jax.lax.cond(on, function, lambda _: zero, item)

    if length(items) <= (_MOST_UNROLLED if unroll and not vectorize else 1):
        turns = [one(*take((items, active), index)) for index in range(length(items))]
        return jax.tree.map(lambda *leaves: jnp.stack(leaves), *turns)
    if vectorize:
        return jax.vmap(one)(items, active)
    return jax.lax.map(lambda pair: one(*pair), (items, active))
