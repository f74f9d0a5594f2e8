"""What every encoder offers, whether it is pretrained, a user's function, or cached."""

import abc
import copy
import functools
import hashlib
import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, TypeAlias

import jax
import numpy as np

from cljax.checks import InputError
from cljax.encoders.pooling import Adapter, Embed
from cljax.frozen import Frozen, freeze
from cljax.types import Array, Tree

Modality: TypeAlias = Literal["image", "text"]
Inputs: TypeAlias = Sequence[Any] | np.ndarray
OnError: TypeAlias = Callable[[int, InputError], None] | None
Encoded: TypeAlias = Iterator[tuple[int, np.ndarray]]
"""Rows of the inputs, each with its feature, in any order."""


class Encoder(abc.ABC):
    """Turns images or texts into feature vectors. Make one with `load` or `from_function`.

    Texts are a list of strings. Images are a uint8 array [N, H, W, C] or [N, H, W], or a sequence
    of paths, files' bytes, PIL images, uint8 arrays, or functions of no arguments that return a
    PIL image. They may differ in size.

    Attributes:
        weights: The arrays that `apply` takes, or None for a user's function.
    """

    weights: Tree = None

    def __init__(self, record: dict[str, Any]) -> None:
        self._record = json.loads(json.dumps(record))

    @property
    def record(self) -> dict[str, Any]:
        """All that decides the features, as JSON. `from_record` reopens the encoder from it."""
        return copy.deepcopy(self._record)

    @property
    def name(self) -> str:
        return self._record["name"]

    @property
    def modality(self) -> Modality:
        return self._record["modality"]

    @property
    def size(self) -> int:
        """The length D of a feature vector."""
        return self._record["size"]

    @property
    def depth(self) -> int:
        """A transformer's number of layers."""
        return len(self._layers)

    @property
    def width(self) -> int:
        """The length of one of a transformer's tokens."""
        return len(self._layers[0]["out"]["bias"])

    @functools.cached_property
    def frozen(self) -> Frozen:
        """Its `weights` for a model's state: all seeds share them, and no checkpoint holds them."""
        if self.weights is None:
            raise self._opaque()
        record = self._record
        # One checkpoint gives other arrays at another image size or precision.
        variant = [record["sha256"], record["dtype"], record["preprocessing"].get("image_size")]
        digest = hashlib.sha256(json.dumps(variant).encode()).hexdigest()
        return freeze(self.weights, name=self.name, revision=record["revision"], sha256=digest)

    def __repr__(self) -> str:
        return f"<{self.modality} encoder {self.name}, with {self.size} features>"

    def __deepcopy__(self, memo: Any) -> "Encoder":
        """An encoder never changes, so scikit-learn's `clone` need not copy its weights."""
        return self

    def __call__(self, inputs: Inputs, *, on_error: OnError = None) -> np.ndarray:
        """The features of N inputs, as float32 [N, D]. No input's depend on another's.

        Args:
            on_error: If given, it is called with the row and the error of each image that cannot
                be read. That row's features are NaN, and the other images are still encoded.

        Raises:
            InputError: If an input cannot be read. The message names it.
        """
        inputs = self._checked(inputs)
        features = np.full((len(inputs), self.size), np.nan, np.float32)
        for row, feature in self._finite(inputs, range(len(inputs)), on_error):
            features[row] = feature
        return features

    def prepare(self, inputs: Inputs) -> np.ndarray:
        """Inputs as one array for `apply`, of a shape that depends only on their number.

        Returns:
            Resized images as uint8 [N, S, S, 3], or token ids as int32 [N, T], padded with -1.
        """
        raise self._opaque()

    def apply(
        self,
        weights: Tree,
        prepared: Array,
        *,
        embed: Embed | None = None,
        adapter: Adapter | None = None,
    ) -> Array:
        """The features [N, D] of prepared inputs, as a pure function for jit, grad and export.

        Args:
            embed: Changes the tokens [N, T, width] that enter a transformer's first layer. It may
                put more in front, such as prompts. All attend to those, and none is pooled.
            adapter: (layer from 0, name, x [N, T, inputs]) -> what to add to the output of that
                dense layer, or None. The names are "query", "key", "value" and "out" in
                attention, and "up" and "down" in the MLP.
        """
        raise self._opaque()

    def save_preprocessing(self, folder: str | os.PathLike[str]) -> list[Path]:
        """Writes what a program without cljax needs to do the work of `prepare`.

        Returns:
            The files: preprocessing.json, and tokenizer.json for a text encoder.
        """
        raise self._opaque()

    @property
    def _layers(self) -> list[Tree]:
        if self.weights is None or "layers" not in self.weights:
            raise InputError(
                f"adapters and prompts are for a transformer, and {self.name} is not one: "
                "use a ViT, a DINOv2 or a text encoder from encoders.load"
            )
        return self.weights["layers"]

    def _identity(self) -> dict[str, Any]:
        """What the feature cache knows it by. The same weights from another place are the same."""
        return {key: value for key, value in self.record.items() if key not in ("name", "revision")}

    @abc.abstractmethod
    def _encode(self, inputs: Inputs, rows: Sequence[int], on_error: OnError) -> Encoded:
        """Encodes those rows, in memory that does not grow with their pixels."""

    def _finite(self, inputs: Inputs, rows: Sequence[int], on_error: OnError) -> Encoded:
        for row, feature in self._encode(inputs, rows, on_error):
            if not np.isfinite(feature).all():
                raise InputError(
                    f"{self.name} gives {self.modality} {row} features that are not finite: "
                    "replace or repair the encoder"
                )
            yield row, feature

    def _checked(self, inputs: Any) -> Inputs:
        """The inputs, in a form that can be indexed by position."""
        kind = self.modality
        several = isinstance(inputs, Iterable) or hasattr(inputs, "__getitem__")
        one = isinstance(inputs, str | bytes | Mapping) or getattr(inputs, "ndim", 1) == 0
        if one or not several:
            raise InputError(
                f"{self.name} takes a list of {kind}s, not one {type(inputs).__name__}: "
                "put it in a list"
            )
        if isinstance(inputs, jax.Array) or hasattr(inputs, "iloc"):
            inputs = np.asarray(inputs)  # A pandas column would be indexed by its labels.
        elif not (hasattr(inputs, "__len__") and hasattr(inputs, "__getitem__")):
            inputs = list(inputs)
        if kind == "text":
            for row, text in enumerate(inputs):
                _check_text(self.name, row, text)
        elif isinstance(inputs, np.ndarray) and inputs.dtype.kind not in "OU" and len(inputs):
            # [H, W, 3] is far more likely one colour image than H grey ones that are 3 wide.
            grey = inputs.ndim == 3 and inputs.shape[2] > 4
            if inputs.dtype != np.uint8 or not (
                grey or (inputs.ndim == 4 and inputs.shape[3] <= 4)
            ):
                raise InputError(
                    f"{self.name} takes images as uint8 [N, height, width, channels], not "
                    f"{inputs.dtype} {list(inputs.shape)}: convert them, with values from 0 to 255"
                )
        return inputs

    def _opaque(self) -> InputError:
        return InputError(
            f"{self.name} is a Python function, which cannot be tuned or exported: "
            "use a checkpoint from encoders.load"
        )


def _check_text(name: str, row: int, text: Any) -> None:
    if not isinstance(text, str):
        raise InputError(
            f"{name} encodes texts, but input {row} is of type {type(text).__name__}: "
            "give a list of strings"
        )
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f"text {row} is not valid Unicode at character {error.start}: "
            "read its file with the right encoding"
        ) from error
