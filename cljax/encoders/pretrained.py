"""Encoders made from a checkpoint: its preprocessing, its network, and a pooling."""

import contextlib
import dataclasses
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
from cljax.encoders.dispatch import Dispatcher, traced_once
from cljax.encoders.hub import Repository, Tensors, one_line
from cljax.encoders.interface import Encoded, Encoder, Inputs, OnError
from cljax.encoders.pooling import (
    Adapter,
    Backbone,
    Changes,
    Embed,
    Pooling,
    Staged,
    joined,
    parts_of,
)
from cljax.encoders.text_settings import TextSettings, read_text_settings
from cljax.io import atomic
from cljax.io.formats import FORMATS, check_format
from cljax.types import Array, Tree

_IMAGE_READERS = {"vit": vision.read_vit, "dinov2": vision.read_vit, "resnet": residual.read_resnet}
_IMAGE_SIZE = Rule(int, "a whole number from 1 to 4096", lambda side: 1 <= side <= 4096)
_MAX_TOKENS = Rule(int, "a whole number of at least 3", lambda count: count >= 3)
_AS_IT_IS = Changes()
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
    prefix: str | None = None,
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
        prefix: What is put before every text, such as the "query: " that E5 needs. The default is
            the checkpoint's default prompt, if it has one.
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
    if not isinstance(prefix, str | None):
        raise InputError(f"prefix must be a string, not {prefix!r:.60}")
    repository = Repository(name, revision)
    choices = {"pooling": pooling, "normalize": normalize, "dtype": dtype}
    with _blaming_the_files(name):
        if _architecture(repository) in _IMAGE_READERS:
            for option, value in (("max_tokens", max_tokens), ("prefix", prefix)):
                if value is not None:
                    raise InputError(f"{name} encodes images: leave {option} out")
            framing = pictures.read_framing(repository)
            framing = framing.at(int(image_size or framing.image_size))
            return _ImageEncoder(repository, repository.tensors(), framing, choices)
        if image_size is not None:
            raise InputError(f"{name} encodes texts: leave the image size out")
        settings, choices["pooling"] = read_text_settings(repository, pooling)
        tensors = repository.tensors()
        longest = len(bert.read_positions(repository.config, tensors))
        if max_tokens and max_tokens > longest:
            raise InputError(f"{repository.name} has {longest} positions: lower max_tokens to that")
        settings = dataclasses.replace(
            settings,
            max_tokens=int(max_tokens or min(settings.max_tokens or longest, longest)),
            prefix=settings.prefix if prefix is None else prefix,
        )
        return _TextEncoder(repository, tensors, settings, choices)


def from_record(record: dict[str, Any], name: str | os.PathLike[str] | None = None) -> Encoder:
    """Reopens exactly the encoder that gave `encoder.record`.

    The preprocessing and the pooling are the record's, whatever the checkpoint's files say now.

    Args:
        name: Where the checkpoint is now, if it has moved.

    Raises:
        InputError: If the weights, the architecture or the tokenizer have changed.
    """
    if not isinstance(record, dict):
        raise InputError(f"an encoder's record is a dictionary, not a {type(record).__name__}")
    check_format("encoder", record.get("format"), "the encoder's record")
    if "sha256" not in record:
        raise InputError(
            f"{record.get('name')} was a Python function, which a record cannot hold: "
            "make it again with encoders.from_function"
        )
    try:
        place, stated = name or record["name"], record["preprocessing"]
        choices = {key: record[key] for key in ("pooling", "normalize", "dtype")}
        revision = None if Path(place).is_dir() else record["revision"]
        is_text = record["modality"] == "text"
    except KeyError as error:
        raise InputError(f"the encoder's record lacks {error}: restore it from a copy") from error
    repository = Repository(place, revision)
    with _blaming_the_files(place):
        tensors = repository.tensors(record["sha256"])
        if tensors.sha256 != record["sha256"]:
            raise _changed(place, "weights")
        encoder: Encoder
        if is_text:
            encoder = _TextEncoder(repository, tensors, TextSettings.from_record(stated), choices)
        else:
            framing = pictures.Framing.from_record(stated)
            encoder = _ImageEncoder(repository, tensors, framing, choices)
    for key in ("architecture", "preprocessing"):
        if encoder.record[key] != record.get(key):
            raise _changed(place, key)
    return encoder


def _changed(place: object, noun: str) -> InputError:
    return InputError(
        f"{place} no longer has the {noun} that the record states, so its features would differ: "
        "restore the original checkpoint"
    )


@contextlib.contextmanager
def _blaming_the_files(name: object) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else one_line(error)
        raise InputError(
            f"the files of {name} do not fit together ({cause}): fetch or save it again"
        ) from error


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
        origin = {
            "format": FORMATS["encoder"],
            "name": repository.name,
            "revision": repository.revision,
        }
        self._kept = record["preprocessing"].get("kept_features")
        widths = [backbone.widths[part.layer] for part in self._parts]
        size = sum(min(width, self._kept or width) for width in widths)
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

    def _features(
        self, weights: Tree, inputs: Any, staged: Staged, changes: Changes = _AS_IT_IS
    ) -> Array:
        parts = self._run(weights, inputs, self._parts, staged, changes)
        return staged(joined, self._record["normalize"], self._kept)(None, parts)

    def _try_shapes(self, *shape: int, dtype: str) -> None:
        """Fails now, and not at the first input, if the tensors contradict config.json."""
        jax.eval_shape(self.apply, self.weights, jax.ShapeDtypeStruct((1, *shape), dtype))

    def save_preprocessing(self, folder: str | os.PathLike[str]) -> list[Path]:
        path = Path(folder, "preprocessing.json")
        path.parent.mkdir(parents=True, exist_ok=True)
        stated = {key: self._record[key] for key in ("format", "modality")}
        atomic.write_json(path, stated | self._record["preprocessing"])
        return [path]


class _ImageEncoder(_Pretrained):
    def __init__(
        self,
        repository: Repository,
        tensors: Tensors,
        framing: pictures.Framing,
        choices: dict[str, Any],
    ) -> None:
        self._framing, side = framing, framing.image_size
        super().__init__(
            repository,
            _IMAGE_READERS[_architecture(repository)](repository.config, tensors, side),
            choices,
            modality="image",
            sha256=tensors.sha256,
            preprocessing=dataclasses.asdict(self._framing),
        )
        self._try_shapes(side, side, 3, dtype="uint8")
        self._dispatcher = Dispatcher(self._features, self.weights)

    def prepare(self, inputs: Inputs) -> np.ndarray:
        inputs, side = self._checked(inputs), self._framing.image_size
        framed = (image for _, image in self._framed(inputs, range(len(inputs)), ahead=64))
        return np.fromiter(framed, np.dtype((np.uint8, (side, side, 3))), len(inputs))

    def apply(
        self,
        weights: Tree,
        prepared: Array,
        *,
        embed: Embed | None = None,
        adapter: Adapter | None = None,
    ) -> Array:
        side = self._framing.image_size
        if prepared.shape[1:] != (side, side, 3):
            raise InputError(
                f"{self.name} takes images [N, {side}, {side}, 3], not {list(prepared.shape)}: "
                "pass them through encoder.prepare"
            )
        return self._features(weights, prepared, traced_once, Changes(embed, adapter))

    def _features(
        self, weights: Tree, inputs: Array, staged: Staged, changes: Changes = _AS_IT_IS
    ) -> Array:
        images = staged(_standardised, self._framing)(None, inputs)
        return super()._features(weights, images, staged, changes)

    def _framed(
        self, inputs: Inputs, rows: Sequence[int], ahead: int, on_error: OnError = None
    ) -> Iterator[tuple[int, np.ndarray]]:
        return pictures.in_threads(
            lambda row: self._framing(pictures.decoded(inputs[row], row)), rows, ahead, on_error
        )

    def _encode(self, inputs: Inputs, rows: Sequence[int], on_error: OnError) -> Encoded:
        size = self._dispatcher.batch_size(len(rows), (self._framing.image_size / 14) ** 2)
        return self._dispatcher(self._framed(inputs, rows, size, on_error), size)


def _standardised(framing: pictures.Framing, _: None, images: Array) -> Array:
    """As everywhere in cljax, bytes stand for 0 to 1, and so floats are on that scale."""
    scale = 1 if images.dtype == jnp.uint8 else 255
    mean, std = np.array(framing.mean, np.float32), np.array(framing.std, np.float32)
    return (images.astype(jnp.float32) * scale - mean) / std


class _TextEncoder(_Pretrained):
    def __init__(
        self,
        repository: Repository,
        tensors: Tensors,
        settings: TextSettings,
        choices: dict[str, Any],
    ) -> None:
        self._tokenizer = wordpieces.Tokenizer(repository, settings)
        self._max_tokens = settings.max_tokens or 0
        unpooled = 0
        if settings.prefix and not settings.pool_prefix:
            unpooled = len(self._tokenizer([""])[0]) - 1  # All but the token that ends a text.
        backbone = bert.read_bert(repository.config, tensors, unpooled)
        if self._tokenizer.vocabulary > len(backbone.weights["words"]):
            raise ValueError("its tokenizer has more tokens than its weights")
        preprocessing = {
            "tokenizer_sha256": self._tokenizer.sha256,
            **settings.to_record(),
            "padding": wordpieces.PADDING,
        }
        super().__init__(
            repository,
            backbone,
            choices,
            modality="text",
            sha256=tensors.sha256,
            preprocessing=preprocessing,
        )
        self._try_shapes(self._max_tokens, dtype="int32")
        self._dispatcher = Dispatcher(self._features, self.weights)

    def prepare(self, inputs: Inputs) -> np.ndarray:
        inputs = self._checked(inputs)
        ids = np.full((len(inputs), self._max_tokens), wordpieces.PADDING, np.int32)
        for rows, texts in self._tokenised(inputs, range(len(inputs))):
            for row, text in zip(rows, texts, strict=True):
                ids[row, : len(text)] = text
        return ids

    def apply(
        self,
        weights: Tree,
        prepared: Array,
        *,
        embed: Embed | None = None,
        adapter: Adapter | None = None,
    ) -> Array:
        longest = self._max_tokens
        if prepared.ndim != 2 or prepared.shape[1] > longest:
            raise InputError(
                f"{self.name} takes token ids [N, at most {longest}], not {list(prepared.shape)}: "
                "pass the texts through encoder.prepare"
            )
        ids = jnp.asarray(prepared, jnp.int32)  # A Dataset holds them as floats, which are exact.
        members = ids[:, None] != wordpieces.PADDING
        return self._features(weights, (ids, members), traced_once, Changes(embed, adapter))[:, 0]

    def save_preprocessing(self, folder: str | os.PathLike[str]) -> list[Path]:
        paths, path = super().save_preprocessing(folder), Path(folder, "tokenizer.json")
        atomic.write_bytes(path, self._tokenizer.spec.encode())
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
