"""ViT (Dosovitskiy et al., 2021) and DINOv2 (Oquab et al., 2024), in transformers' layout."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from cljax.checks import InputError
from cljax.encoders.hub import Tensors
from cljax.encoders.pooling import Backbone, Changes, Part, Staged
from cljax.encoders.transformer import Block, dense, read_layer, read_norm
from cljax.types import Array, Tree

_ATTENTION = {
    **{name: f"attention.attention.{name}" for name in ("query", "key", "value")},
    "out": "attention.output.dense",
}
_VIT = _ATTENTION | {
    "up": "intermediate.dense",
    "down": "output.dense",
    "norm1": "layernorm_before",
    "norm2": "layernorm_after",
}
_DINOV2 = _ATTENTION | {"up": "mlp.fc1", "down": "mlp.fc2", "norm1": "norm1", "norm2": "norm2"}
_DINOV2_SWIGLU = _DINOV2 | {"up": "mlp.weights_in", "down": "mlp.weights_out"}


def read_vit(config: dict[str, Any], tensors: Tensors, image_size: int) -> Backbone:
    """A ViT or a DINOv2, with its position embeddings resized for square images of that size."""
    dinov2, swiglu = config["model_type"] == "dinov2", config.get("use_swiglu_ffn", False)
    block = Block(
        heads=config["num_attention_heads"],
        epsilon=config.get("layer_norm_eps", 1e-6 if dinov2 else 1e-12),
        activation="swiglu" if swiglu else config.get("hidden_act", "gelu"),
        norm_first=True,
    )
    names = _DINOV2_SWIGLU if swiglu else _DINOV2 if dinov2 else _VIT
    layers = []
    for index in range(config["num_hidden_layers"]):
        prefix = f"encoder.layer.{index}."
        layer = read_layer(tensors, prefix, names)
        for branch, name in (("out", "layer_scale1"), ("down", "layer_scale2")) if dinov2 else ():
            scale = tensors[f"{prefix}{name}.lambda1"]  # It folds into the branch's last layer.
            layer[branch] = {key: array * scale for key, array in layer[branch].items()}
        layers.append(layer)

    projection = "embeddings.patch_embeddings.projection"
    kernel = tensors[f"{projection}.weight"]
    width, patch = kernel.shape[0], kernel.shape[-1]
    if image_size % patch:
        nearest = max(round(image_size / patch), 1) * patch
        raise InputError(
            f"the image size must be a multiple of this encoder's {patch}-pixel patches, "
            f"not {image_size}: use {nearest}"
        )
    positions = tensors["embeddings.position_embeddings"][0]
    weights = {
        "patches": {
            "kernel": kernel.transpose(2, 3, 1, 0).reshape(-1, width),
            "bias": tensors[f"{projection}.bias"],
        },
        "class_token": tensors["embeddings.cls_token"][0, 0] + positions[0],
        "positions": _resized_grid(positions[1:], image_size // patch),
        "layers": layers,
        "norm": read_norm(tensors, "layernorm"),
    }
    return Backbone(
        weights=weights,
        run=functools.partial(_run, block, patch),
        widths=[width] * len(layers),
        settings={"type": config["model_type"], "layers": len(layers), **dataclasses.asdict(block)},
        pooling="two-layers",
    )


def _run(
    block: Block,
    patch: int,
    weights: Tree,
    images: Array,
    parts: Sequence[Part],
    staged: Staged,
    changes: Changes,
) -> list[Array]:
    embeddings = {key: weights[key] for key in ("patches", "positions", "class_token")}
    tokens, added = changes.embedded(staged(_embedded, patch)(embeddings, images))
    found = {}
    for index, layer in enumerate(weights["layers"]):
        tokens = changes.step(staged, block, index)(layer, (tokens, None))
        if any(part.layer == index for part in parts):
            found[index] = staged(_summaries, block, added)(weights["norm"], tokens)
    return [found[layer][kind] for layer, kind in parts]


def _embedded(patch: int, weights: Tree, images: Array) -> Array:
    """The tokens [N, T, D] of images [N, S, S, 3], with the class token first."""
    count, side, width = images.shape[0], images.shape[1] // patch, len(weights["class_token"])
    patches = images.reshape(count, side, patch, side, patch * 3).swapaxes(2, 3)
    x = dense(weights["patches"], patches.reshape(-1, patch * patch * 3))
    x = x.reshape(count, side * side, width) + weights["positions"]
    class_tokens = jnp.broadcast_to(weights["class_token"], (count, 1, width))
    return jnp.concatenate([class_tokens, x], axis=1)


def _summaries(block: Block, added: int, norm: Tree, tokens: Array) -> dict[str, Array]:
    """Every layer's tokens pass through the final norm before they are pooled, as in DINOv2."""
    tokens = block.norm(norm, tokens[:, added:])
    return {"class": tokens[:, 0], "mean": tokens[:, 1:].mean(1)}


def _resized_grid(positions: np.ndarray, side: int) -> np.ndarray:
    """Resizes a square grid [S * S, D] as PyTorch's bicubic `interpolate` does.

    `jax.image.resize` would not match: its cubic kernel has a = -0.5 where PyTorch's has -0.75,
    and it drops the taps beyond an edge where PyTorch repeats the edge.
    """
    old, a = math.isqrt(len(positions)), -0.75
    centres = (np.arange(side) + 0.5) * old / side - 0.5
    taps = np.floor(centres).astype(int)[:, None] + np.arange(-1, 3)
    d = np.abs(taps - centres[:, None])
    shares = np.where(d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, a * (((d - 5) * d + 8) * d - 4))
    matrix = np.zeros((side, old))
    np.add.at(matrix, (np.arange(side)[:, None], taps.clip(0, old - 1)), shares)
    grid = positions.reshape(old, old, -1)
    grid = np.einsum("ia,jb,abd->ijd", matrix, matrix, grid, optimize=True)
    return grid.reshape(side * side, -1).astype(np.float32)
