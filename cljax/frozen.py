"""Weights that never train, such as a pretrained encoder's.

A model keeps them in its `model_state`, as a `Frozen` node, so no optimiser sees them. The engine
takes every such node's arrays out of a run's state, and passes one copy to the compiled programs
as an argument that all seeds share. Checkpoints hold none of them.
"""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

import jax
import numpy as np

from cljax.types import Tree, record


@dataclass(frozen=True, kw_only=True)
class Origin:
    """What identifies some frozen weights. A run stores the name, the revision and the hash."""

    name: str
    revision: str | None
    sha256: str
    arrays: Tree = field(compare=False, repr=False)


@record
class Frozen:
    """Weights that never train. Make one with `freeze`, and read its `weights`."""

    weights: Tree
    origin: Origin = field(metadata={"static": True})


def freeze(
    weights: Tree, *, name: str, revision: str | None = None, sha256: str | None = None
) -> Frozen:
    """Marks weights as frozen. Call it once, outside `init`, and put the result in `model_state`.

    Args:
        weights: Any tree of arrays.
        name: Where they come from, such as a checkpoint's name.
        revision: That checkpoint's version.
        sha256: A hash that identifies `weights`. By default it is computed from them.

    Examples:
        >>> body = freeze({"kernel": np.eye(2, dtype="float32")}, name="identity")
        >>> body.weights["kernel"].shape, body.origin.name
        ((2, 2), 'identity')
    """
    if sha256 is None:
        digest = hashlib.sha256()
        for path, leaf in jax.tree.leaves_with_path(weights):
            digest.update(f"{jax.tree_util.keystr(path)}{leaf.shape}{leaf.dtype}".encode())
            digest.update(np.asarray(leaf).tobytes())
        sha256 = digest.hexdigest()
    origin = Origin(name=name, revision=revision, sha256=sha256, arrays=weights)
    return Frozen(weights=weights, origin=origin)


def origins(tree: Tree) -> list[Origin]:
    """The distinct origins of the frozen weights in a tree."""
    nodes = filter(is_frozen, jax.tree.leaves(tree, is_leaf=is_frozen))
    return list(dict.fromkeys(node.origin for node in nodes))


def weights_by_hash(tree: Tree) -> dict[str, Tree]:
    """The frozen weights in a tree, as `restored` takes them."""
    nodes = filter(is_frozen, jax.tree.leaves(tree, is_leaf=is_frozen))
    return {node.origin.sha256: node.weights for node in nodes}


def stripped(tree: Tree) -> Tree:
    """The tree without the arrays of its frozen weights."""
    return _with_weights(tree, lambda origin: None)


def restored(tree: Tree, by_hash: Mapping[str, Tree] | None = None) -> Tree:
    """Undoes `stripped`, with the given arrays or else the original ones."""
    return _with_weights(tree, lambda o: o.arrays if by_hash is None else by_hash[o.sha256])


def is_frozen(node: Tree) -> bool:
    return isinstance(node, Frozen)


def _with_weights(tree: Tree, weights_of: Callable[[Origin], Tree]) -> Tree:
    def changed(node: Tree) -> Tree:
        return replace(node, weights=weights_of(node.origin)) if is_frozen(node) else node

    return jax.tree.map(changed, tree, is_leaf=is_frozen)
