"""Decodes images of any kind, and resizes them as a checkpoint's own preprocessing does."""

import collections
import contextlib
import io
import itertools
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from PIL import Image

from cljax.checks import InputError
from cljax.data.readers import images
from cljax.encoders.hub import Repository, one_line, read_json
from cljax.encoders.interface import OnError

T = TypeVar("T")

_THREADS = min(os.cpu_count() or 1, 16)
_LOCKS = [threading.Lock() for _ in range(61)]
"""A PIL image reads its file on first use, which two threads must not do at once."""
_LONGEST_RESIZED = 16
"""In multiples of the shorter side. Of a longer strip, only the part that is kept is resized."""


@dataclass(frozen=True, kw_only=True)
class Framing:
    """How an image becomes a network's input: resize, keep the middle, and standardise.

    Attributes:
        image_size: The side of the square that is kept.
        resize_to: The length of the shorter side after resizing, or of both without `keep_aspect`.
        resample: The name of Pillow's filter.
        round_offset: Whether the crop's offset is rounded (timm) or rounded down (transformers).
        mean: Each channel's mean, for values from 0 to 255.
        std: Each channel's standard deviation, on that scale.
    """

    image_size: int
    resize_to: int
    keep_aspect: bool = True
    resample: str = "bicubic"
    round_offset: bool = False
    mean: tuple[float, ...] = (0.0, 0.0, 0.0)
    std: tuple[float, ...] = (1.0, 1.0, 1.0)

    @classmethod
    def from_record(cls, stated: dict[str, Any]) -> "Framing":
        return replace(cls(**stated), mean=tuple(stated["mean"]), std=tuple(stated["std"]))

    def at(self, image_size: int) -> "Framing":
        """The same view of an image, at another resolution."""
        resize_to = image_size * self.resize_to // self.image_size
        return replace(self, image_size=image_size, resize_to=resize_to)

    def __call__(self, picture: Image.Image) -> np.ndarray:
        side, resample = self.image_size, Image.Resampling[self.resample.upper()]
        shorter = min(picture.size)
        size = [self.resize_to * n // (shorter if self.keep_aspect else n) for n in picture.size]
        left, top = (round((n - side) / 2) if self.round_offset else (n - side) // 2 for n in size)
        box = (left, top, left + side, top + side)
        if max(size) <= _LONGEST_RESIZED * self.resize_to:
            return np.asarray(picture.resize((size[0], size[1]), resample).crop(box))
        x, y = picture.width / size[0], picture.height / size[1]
        region = (
            left * x,
            top * y,
            min(box[2] * x, picture.width),
            min(box[3] * y, picture.height),
        )
        return np.asarray(picture.resize((side, side), resample, region))


def read_framing(repository: Repository) -> Framing:
    """The preprocessing that a checkpoint's files state, with transformers' defaults."""
    if timm := repository.config.get("pretrained_cfg"):
        side = timm["input_size"][-1]
        return Framing(
            image_size=side,
            resize_to=int(side / timm.get("crop_pct", 0.875)),
            keep_aspect=timm.get("crop_mode", "center") != "squash",
            resample=Image.Resampling[timm["interpolation"].upper()].name.lower(),
            round_offset=True,
            mean=_channels(timm["mean"], 255),
            std=_channels(timm["std"], 255),
        )
    stated = _image_processor(repository)
    kind = stated.get("image_processor_type") or stated.get("feature_extractor_type") or ""
    size = stated.get("size", 224)
    keep_aspect = "shortest_edge" in size if isinstance(size, dict) else kind.startswith("Bit")
    side = resize_to = _side(size)
    if kind.startswith("ConvNext") or "crop_pct" in stated:
        keep_aspect = side < 384
        resize_to = int(side / (stated.get("crop_pct") or 0.875)) if keep_aspect else side
    elif stated.get("do_center_crop", kind.startswith("Bit")):
        side = _side(stated.get("crop_size", 224))
    usual = 3 if kind.startswith(("Bit", "ConvNext", "DeiT")) else 2
    scale = 1 / stated.get("rescale_factor", 1 / 255) if stated.get("do_rescale", True) else 1
    standardise = stated.get("do_normalize", True)
    return Framing(
        image_size=side,
        resize_to=resize_to,
        keep_aspect=keep_aspect,
        resample=Image.Resampling(stated.get("resample", usual)).name.lower(),
        mean=_channels(stated.get("image_mean", 0.5) if standardise else 0, scale),
        std=_channels(stated.get("image_std", 0.5) if standardise else 1, scale),
    )


def _image_processor(repository: Repository) -> dict[str, Any]:
    """Its section of processor_config.json outranks its own file, as in transformers.

    Few checkpoints have the former, so the Hub is asked for it only when the latter is fetched.
    """
    whole, own = "processor_config.json", "preprocessor_config.json"
    worth_asking = repository.at_hand(whole) or not repository.at_hand(own)
    processor = (worth_asking and repository.optional(whole)) or {}
    return processor.get("image_processor") or read_json(repository.required(own))


def _side(size: Any) -> int:
    sides = set(filter(None, size.values())) if isinstance(size, dict) else {size}
    if len(sides) != 1:
        raise InputError(
            f"preprocessor_config.json asks for the size {size}, which is not square: "
            "wrap this model with encoders.from_function"
        )
    return int(sides.pop())


def _channels(values: Any, scale: float) -> tuple[float, ...]:
    return tuple(round(float(value) * scale, 6) for value in np.broadcast_to(values, 3))


def decoded(image: Any, row: int) -> Image.Image:
    """Any kind of image input as upright 8-bit RGB, with anything transparent over white.

    Args:
        row: Its place among the inputs, by which an error names an image that has no file.
    """
    with naming(image, row), contextlib.ExitStack() as files:
        if isinstance(image, str | os.PathLike | bytes):
            file = io.BytesIO(image) if isinstance(image, bytes) else Path(image)
            image = files.enter_context(Image.open(file, formats=images.formats()))
        elif callable(image):
            image = image()
        if not isinstance(image, Image.Image):
            array = pixels(image)
            image = Image.fromarray(array[..., 0] if array.shape[2] == 1 else array)
        if image.width * image.height > (Image.MAX_IMAGE_PIXELS or np.inf):
            raise ValueError(f"it has {image.width:,} by {image.height:,} pixels")
        if 0 in image.size:
            raise ValueError("it has no pixels")
        with _LOCKS[id(image) % len(_LOCKS)]:
            picture = images.plain(image, images.FULL_WHITE)
        return picture if picture.mode == "RGB" else picture.convert("RGB")


def pixels(image: Any) -> np.ndarray:
    """An image that was given as an array, as bytes [H, W, C]."""
    array = np.asarray(image)
    array = array[..., None] if array.ndim == 2 else array
    if array.dtype != np.uint8 or array.ndim != 3 or not 1 <= array.shape[2] <= 4:
        shape = list(np.shape(image))
        raise ValueError(f"it is {array.dtype} {shape}, not uint8 [height, width, 1 to 4 channels]")
    return array


@contextlib.contextmanager
def naming(image: Any, row: int) -> Iterator[None]:
    """Turns a failure to read an image into an `InputError` that names it."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:  # Pillow's decoders report damage in many ways.
        is_path = isinstance(image, str | os.PathLike)
        name = image if is_path else getattr(image, "filename", "") or f"image {row}"
        unknown = isinstance(error, Image.UnidentifiedImageError)
        cause = getattr(error, "strerror", None) or one_line(error)
        cause = "not a PNG, JPEG or like image" if unknown else cause
        raise InputError(f"cannot read {name} ({cause}): convert, replace or remove it") from error


def in_threads(
    function: Callable[[int], T], rows: Iterable[int], ahead: int, on_error: OnError = None
) -> Iterator[tuple[int, T]]:
    """Each row with `function` of it, in order, with about `ahead` results waiting in memory.

    With `on_error`, a row that raises an `InputError` is reported to it and left out.
    """
    pool = ThreadPoolExecutor(_THREADS)
    started = ((row, pool.submit(function, row)) for row in rows)
    try:
        waiting = collections.deque(itertools.islice(started, max(ahead, _THREADS)))
        while waiting:
            row, future = waiting.popleft()
            waiting.extend(itertools.islice(started, 1))
            if on_error and isinstance(error := future.exception(), InputError):
                on_error(row, error)
            else:
                yield row, future.result()
    finally:
        pool.shutdown(cancel_futures=True)
