"""Encoders made from a checkpoint: its preprocessing, its network, and a pooling."""

import dataclasses
import json
import os
import typing
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from cljax.checks import InputError, Rule, checked, require
from cljax.encoders import bert, pictures, residual, vision, wordpieces
from cljax.encoders.dispatch import Dispatcher
from cljax.encoders.hub import Repository, one_line
from cljax.encoders.interface import RECORD_FORMAT, Encoded, Encoder, Inputs, OnError
from cljax.encoders.pooling import Backbone, Pooling, joined, parts_of
from cljax.types import Array, Tree

_IMAGE_READERS = {"vit": vision.read_vit, "dinov2": vision.read_vit, "resnet": residual.read_resnet}
_IMAGE_SIZE = Rule(int, "a whole number from 1 to 4096", lambda side: 1 <= side <= 4096)
_MAX_TOKENS = Rule(int, "a whole number of at least 3", lambda count: count >= 3)
_TEXTS_AT_ONCE = 4096
"""How many are tokenised and packed together."""


@checked
def load(
    name: str | os.PathLike[str],
    image_size: int | None = None,
    *,
    pooling: Pooling | None = None,
    normalize: bool = True,
    max_tokens: int | None = None,
    revision: str | None = None,
    dtype: Literal["float32", "bfloat16"] = "float32",
) -> Encoder:
    """Opens a pretrained ViT, DINOv2, ResNet or BERT-style encoder.

    For example, `load("facebook/dinov2-small", 112)(["cat.jpg", "dog.png"])` is an array
    [2, 1536]. Only safetensors and JSON are read, so a checkpoint cannot run code.

    Args:
        name: A model's name on the Hugging Face Hub, or a folder with the same files. A model in
            the Hub's cache loads with no network.
        image_size: The side of the square that the network sees, if not the checkpoint's own.
        pooling: "class" is the last layer's class token, and "mean" the mean of its patches or
            tokens. "two-layers" joins both, from the last layer and from the one at three quarters
            of the depth, and "four-layers" does so at every quarter. The default is "two-layers"
            for a vision transformer, "mean" for a ResNet, and a text encoder's own.
        normalize: Whether features have unit length, with an equal share for each pooled part.
        max_tokens: Where a text is cut, if not at the checkpoint's own limit.
        revision: A branch, tag or commit on the Hub.
        dtype: With "bfloat16", the factors of dense layers and convolutions are rounded to it.
            Sums, norms and the features stay in float32.

    Raises:
        InputError: If the checkpoint is missing, damaged, or of another architecture.
    """
    if pooling is not None:
        require("pooling", pooling, typing.get_args(Pooling))
    if image_size is not None:
        _IMAGE_SIZE.check("image_size", image_size)
    if max_tokens is not None:
        _MAX_TOKENS.check("max_tokens", max_tokens)
    repository = Repository(name, revision)
    choices = {"pooling": pooling, "normalize": normalize, "dtype": dtype}
    try:
        kind = _architecture(repository)
        if kind in _IMAGE_READERS:
            if max_tokens is not None:
                raise InputError(f"{name} encodes images: leave max_tokens out")
            return _ImageEncoder(repository, kind, image_size, choices)
        if image_size is not None:
            raise InputError(f"{name} encodes texts: leave the image size out")
        return _TextEncoder(repository, max_tokens, choices)
    except InputError:
        raise
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else one_line(error)
        raise InputError(
            f"the files of {name} do not fit together ({cause}): fetch or save it again"
        ) from error


def from_record(record: dict[str, Any], name: str | os.PathLike[str] | None = None) -> Encoder:
    """Reopens exactly the encoder that gave `encoder.record`.

    Args:
        name: Where the checkpoint is now, if it has moved.

    Raises:
        InputError: If the weights, the architecture or the preprocessing have changed.
    """
    if not isinstance(record, dict) or record.get("format") != RECORD_FORMAT:
        raise InputError(
            f"this is not an encoder's record of format {RECORD_FORMAT}: "
            "open it with the version of cljax that wrote it"
        )
    if "sha256" not in record:
        raise InputError(
            f"{record.get('name')} was a Python function, which a record cannot hold: "
            "make it again with encoders.from_function"
        )
    try:
        place, preprocessing = name or record["name"], record["preprocessing"]
        choices = {key: record[key] for key in ("pooling", "normalize", "dtype")}
        revision = None if Path(place).is_dir() else record["revision"]
    except KeyError as error:
        raise InputError(f"the encoder's record lacks {error}: restore it from a copy") from error
    sizes = {key: preprocessing.get(key) for key in ("image_size", "max_tokens")}
    encoder = load(place, revision=revision, **sizes, **choices)
    for key, noun in (("sha256", "weights"), ("architecture",) * 2, ("preprocessing",) * 2):
        if encoder.record[key] != record.get(key):
            raise InputError(
                f"{place} no longer has the {noun} that the record states, so its features "
                "would differ: restore the original checkpoint"
            )
    return encoder


def _architecture(repository: Repository) -> str:
    config = repository.config
    kind = str(config.get("architecture") or config.get("model_type"))
    if "pretrained_cfg" in config and residual.TIMM_ARCHITECTURES.fullmatch(kind):
        return "resnet"
    if kind not in (known := [*_IMAGE_READERS, *bert.LAYOUTS]):
        raise InputError(
            f"{repository.name} has the architecture {kind!r}, not one of {', '.join(known)}: "
            "choose one of those, or wrap it with encoders.from_function"
        )
    return kind


class _Pretrained(Encoder):
    def __init__(
        self, repository: Repository, backbone: Backbone, choices: dict[str, Any], **record: Any
    ) -> None:
        choices = choices | {"pooling": choices["pooling"] or backbone.pooling}
        self._run, self._parts = backbone.run, parts_of(choices["pooling"], backbone)
        origin = {"format": RECORD_FORMAT, "name": repository.name, "revision": repository.revision}
        size = sum(backbone.widths[part.layer] for part in self._parts)
        super().__init__(
            origin | choices | {"size": size, "architecture": backbone.settings} | record
        )

        def placed(path: Any, array: np.ndarray) -> Array:
            dtype = choices["dtype"] if path[-1].key == "kernel" else "float32"
            return jax.device_put(array.astype(dtype, order="C", copy=False))

        self.weights = jax.tree.map_with_path(placed, backbone.weights)

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process, such as a worker of a grid search, reopens the checkpoint."""
        return from_record, (self.record,)

    def _pooled(self, weights: Tree, inputs: Any) -> Array:
        return joined(self._run(weights, inputs, self._parts), self._record["normalize"])

    def _try_shapes(self, *shape: int, dtype: str) -> None:
        """Fails now, and not at the first input, if the tensors contradict config.json."""
        jax.eval_shape(self.apply, self.weights, jax.ShapeDtypeStruct((1, *shape), dtype))

    def save_preprocessing(self, folder: str | os.PathLike[str]) -> list[Path]:
        path = Path(folder, "preprocessing.json")
        path.parent.mkdir(parents=True, exist_ok=True)
        stated = {key: self._record[key] for key in ("format", "modality")}
        path.write_text(json.dumps(stated | self._record["preprocessing"], indent=1), "utf-8")
        return [path]


class _ImageEncoder(_Pretrained):
    def __init__(
        self, repository: Repository, kind: str, image_size: int | None, choices: dict[str, Any]
    ) -> None:
        framing = pictures.read_framing(repository)
        self._framing = framing.at(int(image_size or framing.image_size))
        side, tensors = self._framing.image_size, repository.tensors()
        super().__init__(
            repository,
            _IMAGE_READERS[kind](repository.config, tensors, side),
            choices,
            modality="image",
            sha256=tensors.sha256,
            preprocessing=dataclasses.asdict(self._framing),
        )
        self._try_shapes(side, side, 3, dtype="uint8")
        self._dispatcher = Dispatcher(self.apply, self.weights)

    def prepare(self, inputs: Inputs) -> np.ndarray:
        inputs, side = self._checked(inputs), self._framing.image_size
        framed = (image for _, image in self._framed(inputs, range(len(inputs)), ahead=64))
        return np.fromiter(framed, np.dtype((np.uint8, (side, side, 3))), len(inputs))

    def apply(self, weights: Tree, prepared: Array) -> Array:
        side = self._framing.image_size
        if prepared.shape[1:] != (side, side, 3):
            raise InputError(
                f"{self.name} takes images [N, {side}, {side}, 3], not {list(prepared.shape)}: "
                "pass them through encoder.prepare"
            )
        # As everywhere in cljax, bytes stand for 0 to 1, and so floats are on that scale.
        scale = 1 if prepared.dtype == jnp.uint8 else 255
        mean, std = (np.array(x, np.float32) for x in (self._framing.mean, self._framing.std))
        return self._pooled(weights, (jnp.asarray(prepared, jnp.float32) * scale - mean) / std)

    def _framed(
        self, inputs: Inputs, rows: Sequence[int], ahead: int, on_error: OnError = None
    ) -> Iterator[tuple[int, np.ndarray]]:
        return pictures.in_threads(
            lambda row: self._framing(pictures.decoded(inputs[row], row)), rows, ahead, on_error
        )

    def _encode(self, inputs: Inputs, rows: Sequence[int], on_error: OnError) -> Encoded:
        size = self._dispatcher.batch_size(len(rows), (self._framing.image_size / 14) ** 2)
        return self._dispatcher(self._framed(inputs, rows, size, on_error), size)


class _TextEncoder(_Pretrained):
    def __init__(
        self, repository: Repository, max_tokens: int | None, choices: dict[str, Any]
    ) -> None:
        settings, pooling = wordpieces.read_sentence_settings(repository)
        if not (pooling := choices["pooling"] or pooling):
            raise InputError(
                f"{repository.name} pools its tokens in a way that is not supported: "
                "choose the pooling 'mean' or 'class'"
            )
        tensors = repository.tensors()
        backbone = bert.read_bert(repository.config, tensors)
        longest = len(backbone.weights["positions"])
        if max_tokens and max_tokens > longest:
            raise InputError(f"{repository.name} has {longest} positions: lower max_tokens to that")
        max_tokens = int(max_tokens or min(settings.get("max_seq_length") or longest, longest))
        lower_case = bool(settings.get("do_lower_case"))
        self._tokenizer = wordpieces.Tokenizer(repository, max_tokens, lower_case)
        if self._tokenizer.vocabulary > len(backbone.weights["words"]):
            raise ValueError("its tokenizer has more tokens than its weights")
        super().__init__(
            repository,
            backbone,
            choices | {"pooling": pooling},
            modality="text",
            sha256=tensors.sha256,
            preprocessing=self._tokenizer.settings | {"padding": wordpieces.PADDING},
        )
        self._try_shapes(max_tokens, dtype="int32")
        self._dispatcher = Dispatcher(self._pooled, self.weights)

    def prepare(self, inputs: Inputs) -> np.ndarray:
        inputs = self._checked(inputs)
        ids = np.full((len(inputs), self._tokenizer.max_tokens), wordpieces.PADDING, np.int32)
        for rows, texts in self._tokenised(inputs, range(len(inputs))):
            for row, text in zip(rows, texts, strict=True):
                ids[row, : len(text)] = text
        return ids

    def apply(self, weights: Tree, prepared: Array) -> Array:
        longest = self._tokenizer.max_tokens
        if prepared.ndim != 2 or prepared.shape[1] > longest:
            raise InputError(
                f"{self.name} takes token ids [N, at most {longest}], not {list(prepared.shape)}: "
                "pass the texts through encoder.prepare"
            )
        ids = jnp.asarray(prepared, jnp.int32)  # A Dataset holds them as floats, which are exact.
        return self._pooled(weights, (ids, ids[:, None] != wordpieces.PADDING))[:, 0]

    def save_preprocessing(self, folder: str | os.PathLike[str]) -> list[Path]:
        paths, path = super().save_preprocessing(folder), Path(folder, "tokenizer.json")
        path.write_text(self._tokenizer.spec, "utf-8")
        return [*paths, path]

    def _tokenised(
        self, inputs: Inputs, rows: Sequence[int]
    ) -> Iterator[tuple[Sequence[int], list[Sequence[int]]]]:
        for start in range(0, len(rows), _TEXTS_AT_ONCE):
            some = rows[start : start + _TEXTS_AT_ONCE]
            yield some, self._tokenizer([str(inputs[row]) for row in some])

    def _encode(self, inputs: Inputs, rows: Sequence[int], on_error: OnError) -> Encoded:
        for some, texts in self._tokenised(inputs, rows):
            for length, packs in wordpieces.packed([len(text) for text in texts]).items():
                size = self._dispatcher.batch_size(len(packs), length)
                examples = ((p, wordpieces.laid_out([texts[i] for i in p], length)) for p in packs)
                for pack, slots in self._dispatcher(examples, size):
                    yield from ((some[i], slots[slot]) for slot, i in enumerate(pack))
