"""Which summaries of which layers make up a feature, and how they are joined."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp

from cljax.checks import InputError
from cljax.types import Array, Tree

Pooling = Literal["class", "mean", "two-layers", "four-layers"]
Staged = Callable[..., Callable[[Tree, Tree], Any]]
"""`staged(step, *settings)` is `step(*settings, weights, arrays)` as a function of the last two.

Every array that a step takes or returns, besides the weights, has its examples on the first axis.
"""


Embed = Callable[[Array], Array]
Adapter = Callable[[int, str, Array], Array | None]


class Changes(NamedTuple):
    """What a model that wraps a transformer does to it. `Encoder.apply` describes both."""

    embed: Embed | None = None
    adapter: Adapter | None = None

    def embedded(self, tokens: Array) -> tuple[Array, int]:
        """The tokens, and how many of them were put in front."""
        new = self.embed(tokens) if self.embed else tokens
        if new.ndim != 3 or new.shape[::2] != tokens.shape[::2] or new.shape[1] < tokens.shape[1]:
            raise InputError(
                f"embed was given tokens {list(tokens.shape)}, and returned {list(new.shape)}: "
                "it may change them, or put more in front along axis 1"
            )
        return new, new.shape[1] - tokens.shape[1]

    def step(self, staged: Staged, block: Any, layer: int) -> Callable[[Tree, Tree], Array]:
        """A layer. One with an adapter is traced on its own, since that may differ by layer."""
        if self.adapter is None:
            return staged(block)
        return functools.partial(block, adapter=functools.partial(self.adapter, layer))


class Part(NamedTuple):
    """The class token of a layer, counted from 0, or the mean of its other tokens."""

    layer: int
    kind: str


@dataclass(frozen=True, kw_only=True)
class Backbone:
    """A pretrained network without its head.

    Attributes:
        weights: Its arrays.
        run: (weights, inputs, parts, staged, changes) -> an array [..., width] for each part.
        widths: The width of each layer's output, or of each stage's in a ResNet.
        settings: Everything besides the weights that decides its outputs, as JSON.
        pooling: The pooling to use if none is asked for.
        has_class_token: False for a convolutional network.
    """

    weights: Tree
    run: Callable[[Tree, Any, Sequence[Part], Staged, Changes], list[Array]]
    widths: list[int]
    settings: dict[str, Any]
    pooling: Pooling
    has_class_token: bool = True


def parts_of(pooling: Pooling, backbone: Backbone) -> list[Part]:
    """The parts of a feature, in the order in which they are joined."""
    depth = len(backbone.widths)
    if pooling == "class" and not backbone.has_class_token:
        raise InputError("a ResNet has no class token: use the pooling 'mean'")
    if pooling in ("class", "mean"):
        return [Part(depth - 1, pooling)]
    quarters = (3, 4) if pooling == "two-layers" else (1, 2, 3, 4)
    layers = sorted({max(depth * quarter // 4, 1) - 1 for quarter in quarters})
    kinds = ("class", "mean") if backbone.has_class_token else ("mean",)
    return [Part(layer, kind) for layer in layers for kind in kinds]


def joined(normalize: bool, kept: int | None, _: None, parts: Sequence[Array]) -> Array:
    """A step with no weights, which concatenates the first `kept` features of each part.

    With `normalize`, the parts weigh the same and the whole has length 1.
    """
    parts = [part[..., :kept] for part in parts]
    if normalize:
        parts = [_unit(part) / math.sqrt(len(parts)) for part in parts]
    return jnp.concatenate(parts, axis=-1)


def _unit(x: Array) -> Array:
    return x * jax.lax.rsqrt(jnp.maximum(jnp.sum(x * x, axis=-1, keepdims=True), 1e-24))
