"""LoRA: a pretrained transformer as a `Model` in which only small adapters and a head train."""

import math

import jax
import jax.numpy as jnp

from cljax.checks import Count, Positive, checked
from cljax.encoders.interface import Encoder
from cljax.types import Array, Key, Mode, Model, Tree


@checked
def lora(
    encoder: Encoder, outputs: int, *, rank: Count = 8, alpha: Positive = 8.0, gain: Positive = 16.0
) -> Model:
    """A transformer with low-rank adapters and a linear head (Hu et al., 2022).

    In every layer, the query and value projections x W become

        x W + (alpha / rank) x A B,

    where A [D, rank] starts random and B [rank, D] starts at zero, so training starts from the
    pretrained features. The model takes the arrays that `encoder.prepare` makes. Its `params`
    are the adapters and the head, and its `model_state` is the pretrained weights, as one
    `Frozen` node. There is no dropout.

    Args:
        encoder: A ViT, a DINOv2 or a text encoder, from `load`.
        outputs: The number of classes, or of values to predict.
        rank: The adapters' inner width.
        alpha: Scales the adapters' effect.
        gain: The model's `features`, which the head reads, are the encoder's times this. On
            features of unit length, a head would need many steps to reach confident logits. It
            is not applied to an encoder that was loaded with `normalize=False`.

    References:
        Hu et al., LoRA: Low-Rank Adaptation of Large Language Models, ICLR 2022.
    """
    depth, width, body = encoder.depth, encoder.width, encoder.frozen
    gain = gain if encoder.record["normalize"] else 1

    def init(key: Key, x: Array) -> tuple[Tree, Tree]:
        *keys, head_key = jax.random.split(key, 3)
        bound = 1 / math.sqrt(width)
        adapters = {
            name: {
                "down": jax.random.uniform(key, (depth, width, rank), "float32", -bound, bound),
                "up": jnp.zeros((depth, rank, width), "float32"),
            }
            for name, key in zip(("query", "value"), keys, strict=True)
        }
        head = {
            "kernel": 0.01 * jax.random.normal(head_key, (encoder.size, outputs), "float32"),
            "bias": jnp.zeros(outputs, "float32"),
        }
        return {"adapters": adapters, "head": head}, {"encoder": body}

    def features(
        key: Key,
        params: Tree,
        model_state: Tree,
        x: Array,
        *,
        mode: Mode,
        mask: Array | None = None,
    ) -> tuple[Array, Tree]:
        def adapter(layer: int, name: str, x: Array) -> Array | None:
            if pair := params["adapters"].get(name):
                return x @ (pair["down"][layer] * (alpha / rank)) @ pair["up"][layer]
            return None

        return gain * encoder.apply(model_state["encoder"].weights, x, adapter=adapter), model_state

    def apply(
        key: Key,
        params: Tree,
        model_state: Tree,
        x: Array,
        *,
        mode: Mode,
        mask: Array | None = None,
    ) -> tuple[Array, Tree]:
        found, _ = features(key, params, model_state, x, mode=mode, mask=mask)
        return found @ params["head"]["kernel"] + params["head"]["bias"], model_state

    return Model(init=init, apply=apply, features=features, head=("head",))
