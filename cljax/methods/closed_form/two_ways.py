"""Lets one piece of maths run on NumPy's arrays, compiling nothing, or under `jit`.

The maths calls `xp = library_of(array)`, and uses these functions in place of JAX's control flow.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import jax.scipy.linalg
import numpy as np
import scipy  # It loads its parts when they are first used.

from cljax.types import Tree

T = TypeVar("T")
Values: TypeAlias = Any
"""An array of NumPy's or of JAX's."""


def library_of(array: Values) -> Any:
    return np if isinstance(array, np.ndarray | np.generic) else jnp


def either_way(function: Callable[..., T]) -> Callable[..., T]:
    """Runs `function` as it is if its first argument is `on_host`, and otherwise compiles it."""

    @jax.jit
    @functools.wraps(function)
    def compiled(*arguments: Tree) -> T:
        with jax.default_matmul_precision("highest"), jax.numpy_rank_promotion("allow"):
            return function(*arguments)

    @functools.wraps(function)
    def call(*arguments: Tree) -> T:
        return function(*arguments) if arguments[0].on_host else compiled(*arguments)

    return call


def ratio(top: Values, bottom: Values) -> Values:
    """`top / bottom`, or 0 where `bottom` is not positive."""
    xp = library_of(bottom)
    return top * ((bottom > 0) / xp.where(bottom > 0, bottom, 1))


def eigen(matrix: Values) -> tuple[Values, Values]:
    """A scatter matrix's eigenvalues in rising order, and its eigenvectors as rows."""
    xp = library_of(matrix)
    if xp is np:  # NumPy's own would work in float64, and take twice as long.
        values, vectors = scipy.linalg.eigh(matrix.T, driver="evd", check_finite=False)
    else:
        values, vectors = jnp.linalg.eigh(matrix)
    return xp.maximum(values, 0), vectors.T


def inverse_root(matrix: Values) -> Values:
    """W such that W W' is the inverse of a positive definite matrix."""
    linalg = scipy.linalg if library_of(matrix) is np else jax.scipy.linalg
    eye = library_of(matrix).eye(len(matrix), dtype=matrix.dtype)
    return linalg.solve_triangular(linalg.cholesky(matrix), eye)


def mapped(function: Callable[..., Values], *arrays: Values) -> Values:
    """Applies `function` along the arrays' leading axis, one item at a time."""
    if library_of(arrays[0]) is np:
        return np.stack([function(*items) for items in zip(*arrays, strict=True)])
    return jax.lax.map(lambda items: function(*items), arrays)


def repeated(count: int, function: Callable[[Values, Values], Values], value: Values) -> Values:
    """Applies `function(turn, value)` for `count` turns."""
    if library_of(value) is jnp:
        return jax.lax.fori_loop(0, count, function, value)
    for turn in range(count):
        value = function(turn, value)
    return value


def when(condition: Values, work: Callable[[], T], otherwise: Callable[[], T]) -> T:
    """A `cond` that skips `work` under `vmap` too, if no run needs it."""
    if library_of(condition) is np:
        return work() if condition else otherwise()
    return jax.lax.cond(
        _anywhere(condition),
        lambda: jax.lax.cond(condition, work, otherwise),
        otherwise,
    )


@jax.custom_batching.custom_vmap
def _anywhere(condition: Values) -> Values:
    return condition


@_anywhere.def_vmap
def _anywhere_in_a_batch(size: int, batched: Any, condition: Values) -> tuple[Values, bool]:
    return _anywhere(condition.any()), False
