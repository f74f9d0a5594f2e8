"""An encoder made from any Python function."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from cljax.checks import Count, InputError, Natural, checked
from cljax.encoders import pictures
from cljax.encoders.fingerprint import fingerprint
from cljax.encoders.hub import one_line
from cljax.encoders.interface import Encoded, Encoder, Inputs, Modality, OnError
from cljax.io.formats import FORMATS

_SAMPLES = {
    "text": "The quick brown fox jumps over the lazy dog, and then over 12 more!",
    "image": (np.arange(224 * 224 * 3) % 251).astype(np.uint8).reshape(224, 224, 3),
}


@checked
def from_function(
    function: Callable[[Any], Any],
    *,
    modality: Modality,
    name: str,
    image_size: Natural = 0,
    batch_size: Count = 32,
) -> Encoder:
    """Wraps a function from a batch of inputs to their features [n, D], which are used as they are.

    The function is called once straight away, on a made-up input, to learn D.

    >>> counts = lambda texts: [[len(text), text.count(" ")] for text in texts]
    >>> from_function(counts, modality="text", name="counts")(["one two", "three"]).tolist()
    [[7.0, 1.0], [5.0, 0.0]]

    Args:
        function: It gets a list of strings, or a list of upright RGB images as uint8 [H, W, 3].
        name: What records and messages call it.
        image_size: If given, the function gets one array [n, S, S, 3] instead, of images whose
            shorter side was scaled to S and whose middle was kept.
        batch_size: The most inputs in one call.
    """
    if not callable(function) or not isinstance(name, str) or not name:
        raise InputError("from_function needs a function and a name for it: give both")
    if image_size and modality == "text":
        raise InputError(f"{name} encodes texts: leave the image size out")
    return _Function(function, modality, name, int(image_size), batch_size)


class _Function(Encoder):
    def __init__(
        self, function: Any, modality: Modality, name: str, image_size: int, batch_size: int
    ) -> None:
        record: dict[str, Any] = {"format": FORMATS["encoder"], "name": name, "modality": modality}
        super().__init__(record | {"preprocessing": {"image_size": image_size or None}})
        self._function, self._batch_size = function, batch_size
        self._framing = None
        if image_size:
            self._framing = pictures.Framing(image_size=image_size, resize_to=image_size)
        self._record["size"] = self._sampled().shape[1]

    def _sampled(self) -> np.ndarray:
        return self._called([self._read([_SAMPLES[self.modality]], 0)])

    def _identity(self) -> dict[str, Any]:
        """The sample's features tell apart what code does not show, such as a library's model."""
        return self.record | {"function": fingerprint((self._function, self._sampled()))}

    def _read(self, inputs: Inputs, row: int) -> Any:
        if self.modality == "text":
            return str(inputs[row])
        picture = pictures.decoded(inputs[row], row)
        return self._framing(picture) if self._framing else np.array(picture)

    def _called(self, batch: list[Any]) -> np.ndarray:
        returned = self._function(np.stack(batch) if self._framing else batch)
        size = self._record.get("size")
        remedy = f"make it return numbers [{len(batch)}, {size or 'D'}] for {len(batch)} inputs"
        try:
            features = np.array(returned, np.float32)
        except (TypeError, ValueError) as error:
            raise InputError(f"{self.name} gave no array ({one_line(error)}): {remedy}") from error
        if features.ndim != 2 or features.shape != (len(batch), size or features.shape[1] or 1):
            raise InputError(f"{self.name} gave the shape {list(features.shape)}: {remedy}")
        return features

    def _encode(self, inputs: Inputs, rows: Sequence[int], on_error: OnError) -> Encoded:
        read = functools.partial(self._read, inputs)
        items: Iterator[tuple[int, Any]] = ((row, read(row)) for row in rows)
        if self.modality == "image":
            items = pictures.in_threads(read, rows, self._batch_size, on_error)
        while batch := dict(itertools.islice(items, self._batch_size)):
            yield from zip(batch, self._called(list(batch.values())), strict=True)
