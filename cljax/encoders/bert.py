"""BERT (Devlin et al., 2019) and its relatives RoBERTa, DistilBERT and MPNet.

A row of tokens may hold several texts. Each attends only to itself and counts its own positions,
so its features are those that it would have alone.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from cljax.checks import InputError
from cljax.encoders.hub import Tensors
from cljax.encoders.pooling import Backbone, Changes, Part, Staged
from cljax.encoders.transformer import HIGHEST, Block, read_layer, read_norm
from cljax.types import Array, Tree

_BERT = {
    **{name: f"attention.self.{name}" for name in ("query", "key", "value")},
    "out": "attention.output.dense",
    "up": "intermediate.dense",
    "down": "output.dense",
    "norm1": "attention.output.LayerNorm",
    "norm2": "output.LayerNorm",
}
_DISTILBERT = {
    **{name: f"attention.{name[0]}_lin" for name in ("query", "key", "value")},
    "out": "attention.out_lin",
    "up": "ffn.lin1",
    "down": "ffn.lin2",
    "norm1": "sa_layer_norm",
    "norm2": "output_layer_norm",
}
_MPNET = _BERT | {
    **{name: f"attention.attn.{name[0]}" for name in ("query", "key", "value", "out")},
    "norm1": "attention.LayerNorm",
}
LAYOUTS = {
    "bert": _BERT,
    "roberta": _BERT,
    "xlm-roberta": _BERT,
    "distilbert": _DISTILBERT,
    "mpnet": _MPNET,
}
_MASKED = -1e30


def read_bert(config: dict[str, Any], tensors: Tensors, unpooled: int) -> Backbone:
    """A text encoder, whose `run` takes token ids [N, T] and `members` [N, S, T].

    `members[n, s, t]` says whether token t of row n belongs to that row's text s. Each part
    comes back as [N, S, D].

    Args:
        unpooled: How many of each text's first tokens are left out of the pooling.
    """
    kind = config["model_type"]
    if config.get("position_embedding_type", "absolute") != "absolute" or config.get("is_decoder"):
        raise InputError(
            "this BERT's config.json changes its attention: wrap it with encoders.from_function"
        )
    distilled = kind == "distilbert"
    block = Block(
        heads=config["n_heads" if distilled else "num_attention_heads"],
        epsilon=config.get("layer_norm_eps", 1e-12),
        activation=config.get("activation" if distilled else "hidden_act", "gelu"),
        norm_first=False,
    )
    layers = [
        read_layer(
            tensors, f"{'transformer' if distilled else 'encoder'}.layer.{i}.", LAYOUTS[kind]
        )
        for i in range(config["n_layers" if distilled else "num_hidden_layers"])
    ]
    positions = read_positions(config, tensors)
    if kind not in ("distilbert", "mpnet"):
        positions = positions + tensors["embeddings.token_type_embeddings.weight"][0]
    weights = {
        "words": tensors["embeddings.word_embeddings.weight"],
        "positions": positions,
        "norm": read_norm(tensors, "embeddings.LayerNorm"),
        "layers": layers,
    }
    if kind == "mpnet":
        weights["distances"] = tensors["encoder.relative_attention_bias.weight"]
    return Backbone(
        weights=weights,
        run=functools.partial(_run, block, unpooled),
        widths=[positions.shape[1]] * len(layers),
        settings={"type": kind, "layers": len(layers), **dataclasses.asdict(block)},
        pooling="mean",
    )


def read_positions(config: dict[str, Any], tensors: Tensors) -> np.ndarray:
    """The embedding of each position. Some kinds start counting after their padding token's id."""
    from_zero = config["model_type"] in ("bert", "distilbert")
    start = 0 if from_zero else config.get("pad_token_id", 1) + 1
    return tensors["embeddings.position_embeddings.weight"][start:]


def _run(
    block: Block,
    unpooled: int,
    weights: Tree,
    inputs: tuple[Array, Array],
    parts: Sequence[Part],
    staged: Staged,
    changes: Changes,
) -> list[Array]:
    embeddings = {key: weights[key] for key in weights if key != "layers"}
    tokens, bias, ranks = staged(_embedded, block)(embeddings, inputs)
    tokens, added = changes.embedded(tokens)
    if added:  # Every token attends to the new ones, and they attend to the text as its first does.
        bias = jnp.pad(bias, [(0, 0), (0, 0), (added, 0), (0, 0)], "edge")
        bias = jnp.pad(bias, [(0, 0), (0, 0), (0, 0), (added, 0)])
        ranks = jnp.pad(ranks, [(0, 0), (0, 0), (added, 0)])
    found = {}
    for index, layer in enumerate(weights["layers"]):
        tokens = changes.step(staged, block, index)(layer, (tokens, bias))
        for part in parts:
            if part.layer == index:
                found[part] = staged(_pooled, part.kind, unpooled)(None, (tokens, ranks))
    return [found[part] for part in parts]


def _embedded(block: Block, weights: Tree, inputs: tuple[Array, Array]) -> tuple[Array, ...]:
    """The tokens [N, T, D], the bias that keeps texts apart, and the ranks [N, S, T].

    A token's rank counts from 1 within its own text, and is 0 in the row's other texts.
    """
    ids, members = inputs
    ranks = jnp.cumsum(members, axis=2) * members
    positions = jnp.maximum(ranks.max(1) - 1, 0)
    tokens = jnp.take(weights["words"], ids, axis=0, mode="clip")
    tokens += jnp.take(weights["positions"], positions, axis=0, mode="clip")

    owners = jnp.where(members.any(1), members.argmax(1), -1)
    bias = jnp.where(owners[:, None, :, None] == owners[:, None, None, :], 0.0, _MASKED)
    if "distances" in weights:
        bias += jnp.take(weights["distances"].T, _distance_buckets(ids.shape[1]), axis=1)
    return block.norm(weights["norm"], tokens), bias, ranks


def _pooled(kind: str, unpooled: int, _: None, inputs: tuple[Array, Array]) -> Array:
    tokens, ranks = inputs
    counted = ranks == unpooled + 1 if kind == "class" else ranks > unpooled
    shares = counted / jnp.maximum(counted.sum(2, keepdims=True), 1).astype(tokens.dtype)
    return jnp.matmul(shares, tokens, precision=HIGHEST)


def _distance_buckets(length: int) -> Array:
    """MPNet's 16 buckets a side [T, T]: one for each distance below 8, then two an octave."""
    ahead = jnp.arange(length)[None] - jnp.arange(length)[:, None]
    edges = [*range(1, 8), *(8 * 2 ** (step / 2) for step in range(8))]
    return (abs(ahead)[..., None] >= np.array(edges, np.float32)[None, None]).sum(2) + 16 * (
        ahead > 0
    )
