"""ResNets (He et al., 2016), in transformers' layout and in timm's.

Batch norm always uses the checkpoint's running statistics, so it folds into the convolutions.
"""

import functools
import itertools
import re
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from cljax.checks import InputError
from cljax.encoders.hub import Tensors
from cljax.encoders.pooling import Backbone, Changes, Part, Staged
from cljax.encoders.transformer import HIGHEST, dense
from cljax.networks.convolution import patches
from cljax.types import Array, Tree

TIMM_ARCHITECTURES = re.compile(r"resnet\d+")
"""timm's variants, such as resnet50d, have other stems or shortcuts."""

_EPSILON = 1e-5
# For each kind of layer, the names of its convolution and of its batch norm.
_TRANSFORMERS = {
    "stem": ("embedder.embedder.convolution", "embedder.embedder.normalization"),
    "branch": ("{block}.layer.{from_0}.convolution", "{block}.layer.{from_0}.normalization"),
    "shortcut": ("{block}.shortcut.convolution", "{block}.shortcut.normalization"),
}
_TIMM = {
    "stem": ("conv1", "bn1"),
    "branch": ("{block}.conv{from_1}", "{block}.bn{from_1}"),
    "shortcut": ("{block}.downsample.0", "{block}.downsample.1"),
}


def read_resnet(config: dict[str, Any], tensors: Tensors, image_size: int) -> Backbone:
    """A ResNet of basic or bottleneck blocks. It takes images of any size."""
    timm = config.get("model_type") != "resnet"
    if config.get("hidden_act", "relu") != "relu" or config.get("model_args"):
        raise InputError(
            "this ResNet's config.json changes its layers: wrap it with encoders.from_function"
        )

    def read(kind: str, block: str = "", index: int = 0, needed: bool = False) -> Tree:
        names = (_TIMM if timm else _TRANSFORMERS)[kind]
        conv, norm = (name.format(block=block, from_0=index, from_1=index + 1) for name in names)
        return _folded(tensors, conv, norm) if needed or f"{conv}.weight" in tensors else None

    stages: list[list[Tree]] = [[] for _ in config.get("depths", range(4))]
    for stage, blocks in enumerate(stages):
        for index in itertools.count():
            name = f"layer{stage + 1}.{index}" if timm else f"encoder.stages.{stage}.layers.{index}"
            if not (first := read("branch", name, 0, needed=index == 0)):
                break
            branch = [first, read("branch", name, 1, needed=True), read("branch", name, 2)]
            blocks.append(
                {"branch": list(filter(None, branch)), "shortcut": read("shortcut", name)}
            )
    strides = {
        "stride_first_stage": config.get("downsample_in_first_stage", False),
        "stride_first_layer": config.get("downsample_in_bottleneck", False),
    }
    return Backbone(
        weights={"stem": read("stem", needed=True), "stages": stages},
        run=functools.partial(_run, *strides.values()),
        widths=[len(blocks[-1]["branch"][-1]["bias"]) for blocks in stages],
        settings={"type": "resnet", **strides},
        pooling="mean",
        has_class_token=False,
    )


def _folded(tensors: Tensors, conv: str, norm: str) -> Tree:
    scale = tensors[f"{norm}.weight"] / (tensors[f"{norm}.running_var"] + _EPSILON) ** 0.5
    return {
        "kernel": tensors[f"{conv}.weight"].transpose(2, 3, 1, 0) * scale,
        "bias": tensors[f"{norm}.bias"] - tensors[f"{norm}.running_mean"] * scale,
    }


def _run(
    stride_first_stage: bool,
    stride_first_layer: bool,
    weights: Tree,
    images: Array,
    parts: Sequence[Part],
    staged: Staged,
    changes: Changes,
) -> list[Array]:
    """Few of a ResNet's blocks have the same shapes, so it is all one step."""
    if any(changes):
        raise InputError("embed and adapter are for a transformer, and a ResNet has no tokens")
    means = staged(_stage_means, stride_first_stage, stride_first_layer)(weights, images)
    return [means[part.layer] for part in parts]


def _stage_means(
    stride_first_stage: bool, stride_first_layer: bool, weights: Tree, images: Array
) -> list[Array]:
    x = jax.nn.relu(_convolved(weights["stem"], images, 2))
    edges = ((0, 0), (1, 1), (1, 1), (0, 0))
    x = lax.reduce_window(x, -jnp.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), edges)
    means = []
    for stage, blocks in enumerate(weights["stages"]):
        for index, block in enumerate(blocks):
            stride = 2 if index == 0 and (stage > 0 or stride_first_stage) else 1
            strided = 1 if len(block["branch"]) == 3 and not stride_first_layer else 0
            h = x
            for depth, layer in enumerate(block["branch"]):
                h = _convolved(
                    layer, jax.nn.relu(h) if depth else h, stride if depth == strided else 1
                )
            shortcut = _convolved(block["shortcut"], x, stride) if block["shortcut"] else x
            x = jax.nn.relu(h + shortcut)
        means.append(x.mean((1, 2)))
    return means


def _convolved(layer: Tree, x: Array, stride: int) -> Array:
    """A CPU has no convolution in bfloat16, and only its products are fast for 1 x 1 kernels."""
    kernel = layer["kernel"]
    size, exact = len(kernel), kernel.dtype == jnp.float32

    def native(x: Array, kernel: Array, bias: Array) -> Array:
        return bias + lax.conv_general_dilated(
            x,
            kernel,
            (stride, stride),
            [(size // 2, size // 2)] * 2,
            dimension_numbers=("NHWC", "HWIO", "NHWC"),
            precision=HIGHEST if exact else lax.Precision.DEFAULT,
            preferred_element_type=jnp.float32,
        )

    def product(x: Array, kernel: Array, bias: Array) -> Array:
        padded = jnp.pad(x, [(0, 0), *[(size // 2, size // 2)] * 2, (0, 0)])
        windows = patches(padded, (size, size), (stride, stride))
        flat = {"kernel": kernel.reshape(-1, len(bias)), "bias": bias}
        return dense(flat, windows.reshape(-1, windows.shape[3])).reshape(*windows.shape[:3], -1)

    on_cpu = product if size == 1 or (size == 3 and not exact) else native
    operands = x.astype(kernel.dtype), kernel, layer["bias"]
    return lax.platform_dependent(*operands, cpu=on_cpu, default=native)
