"""The transformer block that ViT, DINOv2 and BERT share, and the reading of its weights.

Within a block, activations are one matrix [N * T, D], so that a dense layer is one 2-D product.
"""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from cljax.checks import InputError
from cljax.encoders.hub import Tensors
from cljax.types import Array, Tree

HIGHEST = lax.Precision.HIGHEST
_THIRDS = ("query", "key", "value")


def _gelu(x: Array) -> Array:
    """The exact GELU. `jax.nn.gelu` reaches it through erfc, which is slower on a CPU."""
    return 0.5 * x * (1 + lax.erf(x * math.sqrt(0.5)))


def _swiglu(x: Array) -> Array:
    gate, value = jnp.split(x, 2, axis=-1)
    return jax.nn.silu(gate) * value


_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "gelu": _gelu,
    "gelu_new": jax.nn.gelu,
    "gelu_pytorch_tanh": jax.nn.gelu,
    "relu": jax.nn.relu,
    "swiglu": _swiglu,
}


@dataclass(frozen=True, kw_only=True)
class Block:
    """Self-attention and then an MLP, each with a residual connection and a layer norm.

    Attributes:
        norm_first: Whether each norm comes before its branch (ViT) or after the sum (BERT).
    """

    heads: int
    epsilon: float
    activation: str
    norm_first: bool

    def __post_init__(self) -> None:
        if self.activation not in _ACTIVATIONS:
            raise InputError(
                f"the activation {self.activation!r} is not one of {', '.join(_ACTIVATIONS)}: "
                "wrap this model with encoders.from_function"
            )

    def __call__(
        self,
        layer: Tree,
        inputs: tuple[Array, Array | None],
        adapter: Callable[[str, Array], Array | None] = lambda name, x: None,
    ) -> Array:
        """Transforms tokens [N, T, D], given with any bias of attention logits [N, heads, T, T].

        Args:
            adapter: (a dense layer's name, its input) -> what to add to its output, or None.
        """
        tokens, bias = inputs

        def adapted(name: str, x: Array, y: Array) -> Array:
            extra = adapter(name, x.reshape(*tokens.shape[:2], -1))
            return y if extra is None else y + extra.reshape(y.shape)

        def through(name: str, x: Array) -> Array:
            return adapted(name, x, dense(layer[name], x))

        def mlp(x: Array) -> Array:
            return through("down", _ACTIVATIONS[self.activation](through("up", x)))

        x = tokens.reshape(-1, tokens.shape[2])
        h = self.norm(layer["norm1"], x) if self.norm_first else x
        qkv = dense(layer["qkv"], h)
        thirds = jnp.split(qkv, 3, axis=1)
        changed = [adapted(*each) for each in zip(_THIRDS, [h] * 3, thirds, strict=True)]
        if any(map(operator.is_not, changed, thirds)):
            qkv = jnp.concatenate(changed, axis=1)
        x += through("out", self._attention(qkv, tokens.shape[1], bias))
        if self.norm_first:
            x += mlp(self.norm(layer["norm2"], x))
        else:
            x = self.norm(layer["norm1"], x)
            x = self.norm(layer["norm2"], x + mlp(x))
        return x.reshape(tokens.shape)

    def norm(self, layer: Tree, x: Array) -> Array:
        x -= x.mean(-1, keepdims=True)
        x *= lax.rsqrt((x * x).mean(-1, keepdims=True) + self.epsilon)
        return x * layer["scale"] + layer["bias"]

    def _attention(self, qkv: Array, length: int, bias: Array | None) -> Array:
        width = qkv.shape[1] // 3
        size = width // self.heads
        q, k, v = qkv.reshape(-1, length, 3, self.heads, size).transpose(2, 0, 3, 1, 4)
        q /= math.sqrt(size)
        logits = jnp.einsum("nhqd,nhkd->nhqk", q, k, precision=HIGHEST)
        if bias is not None:
            logits += bias
        # The softmax's division comes after the product, where there are fewer values to divide.
        odds = jnp.exp(logits - lax.stop_gradient(logits.max(-1, keepdims=True)))
        mixed = jnp.einsum("nhqk,nhkd->nhqd", odds, v, precision=HIGHEST)
        return (mixed / odds.sum(-1, keepdims=True)).transpose(0, 2, 1, 3).reshape(-1, width)


def dense(layer: Tree, x: Array) -> Array:
    """x W + b, with the factors at the kernel's precision and the sum in float32."""
    kernel = layer["kernel"]
    precision = HIGHEST if kernel.dtype == jnp.float32 else lax.Precision.DEFAULT
    x = x.astype(kernel.dtype)
    return jnp.dot(x, kernel, precision=precision, preferred_element_type="float32") + layer["bias"]


def read_dense(tensors: Tensors, *names: str) -> Tree:
    """PyTorch's linear layers (out, in), side by side as one kernel (in, out) and one bias."""
    matrices = [tensors[f"{name}.weight"] for name in names]
    biases = [
        tensors[f"{name}.bias"] if f"{name}.bias" in tensors else np.zeros(len(matrix), np.float32)
        for name, matrix in zip(names, matrices, strict=True)
    ]
    return {"kernel": np.concatenate(matrices).T, "bias": np.concatenate(biases)}


def read_norm(tensors: Tensors, name: str) -> Tree:
    return {"scale": tensors[f"{name}.weight"], "bias": tensors[f"{name}.bias"]}


def read_layer(tensors: Tensors, prefix: str, names: dict[str, str]) -> Tree:
    """One block's weights. `names` gives the checkpoint's name for each, after `prefix`."""
    layer = {"qkv": read_dense(tensors, *(prefix + names[key] for key in _THIRDS))}
    layer |= {key: read_dense(tensors, prefix + names[key]) for key in ("out", "up", "down")}
    return layer | {key: read_norm(tensors, prefix + names[key]) for key in ("norm1", "norm2")}
