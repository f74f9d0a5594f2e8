"""Decoding images of mixed sizes, modes and depths into one array."""

import collections
import contextlib
import functools
import io
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps

from cljax.checks import InputError
from cljax.data import arrays, limits

Picture = tuple[object, Any]
"""What to call an image, and its path, bytes, array or Pillow image, or a function giving one."""

_MAY_BE_DEEP = (".png", ".tif", ".tiff", ".pgm", ".pnm", ".jp2")
SUFFIXES = (
    *_MAY_BE_DEEP, ".jpg", ".jpeg", ".jfif", ".jpe", ".bmp", ".gif", ".webp", ".avif", ".pbm",
    ".ppm",
)  # fmt: skip
UNREADABLE = (
    ".heic", ".heif", ".dcm", ".svg", ".jxl", ".psd", ".tga", ".exr", ".nii", ".fits", ".raw",
    ".dng", ".cr2", ".cr3", ".crw", ".nef", ".nrw", ".arw", ".orf", ".raf", ".rw2", ".pef", ".srw",
)  # fmt: skip
"""Images that are refused, rather than passed over."""
FULL_WHITE = 2**16 - 1
STRETCHED_SIDE = 28
_LARGEST_KEPT = 128
_DEFAULT_SIDE = 64


@functools.cache
def formats() -> list[str]:
    """Those that Pillow may open. Some of its others start outside programs."""
    Image.init()
    safe = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "PPM", "JPEG2000")
    return [known for known in safe if known in Image.OPEN]


def white_level(pictures: Iterable[Picture]) -> int:
    """The value that means white in 16-bit files: sensors often fill only 10, 12 or 14 bits."""
    peak, widened, colour = 0, True, None
    for picture in pictures:
        if str(picture[0]).lower().endswith(_MAY_BE_DEEP) or isinstance(picture[1], Image.Image):
            with _opened(picture) as opened:
                if _is_deep(opened):
                    values = np.asarray(_upright(opened))
                    peak = max(peak, int(values.max()))
                    widened = widened and not (values % 257).any()  # As bytes are widened.
                elif "RGB;16" in str(getattr(opened, "tile", "")):  # Pillow keeps the high byte.
                    colour, widened = picture[0], False
                    peak = max(peak, 256 * int(np.asarray(opened).max()))
            if peak >= 2**14:
                return FULL_WHITE
    if colour:
        raise InputError(
            f"{colour} has colour in the low bits of 16, which would be lost: save the images with "
            "8 bits, or as arrays in an .npz file"
        )
    return FULL_WHITE if widened else next(2**n - 1 for n in (8, 10, 12, 14) if peak < 2**n)


def stacked(
    name: object, pictures: Sequence[Picture], side: int = 0, white: int = FULL_WHITE
) -> np.ndarray:
    """Images [N, H, W, 1 or 3], with one channel if all are grey.

    Args:
        side: The height and width. With 0, the size that most images have is kept if it is at
            most 128 a side, and otherwise it is 64.
    """
    sizes: collections.Counter[tuple[int, int]] = collections.Counter()
    channels = 1
    for picture in pictures:
        with _opened(picture) as opened:
            turned = opened.getexif().get(ExifTags.Base.Orientation, 1) in (5, 6, 7, 8)
            turned = turned and opened.format != "TIFF"  # Pillow gives a TIFF's upright size.
            sizes[opened.size if turned else opened.size[::-1]] += 1
            channels = channels if Image.getmodebase(opened.mode) == "L" else 3
    size, count = sizes.most_common(1)[0]
    if side or max(size) > _LARGEST_KEPT or 2 * count <= len(pictures):
        size = (side or _DEFAULT_SIDE,) * 2
    x = decoded(name, pictures, (*size, channels), white)
    if channels == 1 or any((x[rows] != x[rows, ..., :1]).any() for rows in limits.blocks(x)):
        return x
    return arrays.mapped(str(name), x, lambda part: part[..., :1])


def decoded(
    name: object, pictures: Sequence[Picture], shape: Sequence[int], white: int = FULL_WHITE
) -> np.ndarray:
    """Images at one shape: bytes, or floats from 0 to 1 where a lower `white` has more levels."""
    if len(shape) != 3 or shape[2] not in (1, 3):
        raise InputError(f"{name} holds images, but the inputs must have shape {tuple(shape)}")
    fine, size = white != FULL_WHITE, (shape[0], shape[1])
    x = limits.allocate(name, (len(pictures), *shape), np.float32 if fine else np.uint8)
    for row, picture in enumerate(pictures):
        with _opened(picture) as opened:
            if fine and _is_deep(opened):
                values = np.asarray(_upright(opened), np.float32) / white
                image = Image.fromarray(values)
            else:
                image = plain(opened, white).convert("RGB" if shape[2] == 3 else "L")
            values = np.atleast_3d(np.asarray(_fitted(image, size)))
        x[row] = values / 255 if fine and values.dtype == np.uint8 else values
    return x


def for_encoder(pictures: Sequence[Picture], white: int = FULL_WHITE) -> list[Any]:
    """Paths, or functions that give a Pillow image, so that nothing is decoded before its turn."""

    def load(picture: Picture) -> Image.Image:
        with _opened(picture) as opened:
            return plain(opened, white).convert("RGB")

    return [
        picture[1]
        if isinstance(picture[1], Path) and white == FULL_WHITE
        else functools.partial(load, picture)
        for picture in pictures
    ]


def reshaped(name: str, x: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """Images [N, H, W, C] at another size, or grey ones with more channels."""
    if x.shape[1:] == tuple(shape):
        return x
    if x.ndim != 4 or len(shape) != 3 or x.shape[3] not in (1, shape[2]):
        raise InputError(f"the inputs of {name} have shape {x.shape[1:]}, not {tuple(shape)}")

    def one(image: np.ndarray) -> np.ndarray:
        planes = (Image.fromarray(image[..., channel]) for channel in range(image.shape[2]))
        fitted = np.stack([np.asarray(_fitted(p, (shape[0], shape[1]))) for p in planes], axis=2)
        return np.broadcast_to(fitted, shape)

    return arrays.mapped(name, x, lambda part: np.stack([one(image) for image in part]))


def stretched(image: np.ndarray) -> np.ndarray:
    """An image at 28x28x3, stretched over 0 to 255 as in VC-BML's published setting."""
    image = np.repeat(image, 3 // image.shape[2], axis=2)
    if image.shape[:2] != (STRETCHED_SIDE, STRETCHED_SIDE):
        image = np.asarray(
            Image.fromarray(image).resize(
                (STRETCHED_SIDE, STRETCHED_SIDE), Image.Resampling.LANCZOS
            )
        )
    low, high = image.min(), image.max()
    if high - low == 255:
        return image
    return np.rint((image - low) * np.float32(255 / max(int(high - low), 1))).astype(np.uint8)


def _is_deep(image: Image.Image) -> bool:
    return image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM")


def _upright(opened: Any) -> Image.Image:
    if opened.format == "TIFF":
        # Pillow scrambles a turned TIFF if it maps the file, as it does when it knows the name.
        name, opened.filename = opened.filename, ""
        try:
            opened.load()
        finally:
            opened.filename = name
    return ImageOps.exif_transpose(opened)


def plain(opened: Image.Image, white: int) -> Image.Image:
    """An image with 8 bits, upright, with anything transparent over white."""
    image = _upright(opened)
    if _is_deep(opened):
        image = Image.fromarray(
            np.rint(np.asarray(image) / (white / 255)).clip(0, 255).astype("u1")
        )
    if image.mode in ("I", "F"):
        raise ValueError("its 32-bit values have no known range")
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image


def _fitted(image: Image.Image, size: tuple[int, int]) -> Image.Image:
    """Scales an image until it just covers `size`, and keeps the middle."""
    scale = max(size[0] / image.height, size[1] / image.width)
    width, height = round(image.width * scale), round(image.height * scale)
    left, top = (width - size[1]) // 2, (height - size[0]) // 2
    scaled = image.resize((width, height), Image.Resampling.LANCZOS)
    return scaled.crop((left, top, left + size[1], top + size[0]))


def _of_array(name: object, values: np.ndarray) -> Image.Image:
    x = arrays.laid_out(str(name), values[None])
    if x.ndim != 4:
        raise ValueError(f"an array of shape {values.shape} is not an image")
    x = arrays.to_bytes(str(name), x)[0]
    return Image.fromarray(x[..., 0] if x.shape[2] == 1 else x)


@contextlib.contextmanager
def _opened(picture: Picture) -> Iterator[Image.Image]:
    name, content = picture
    try:
        content = content() if callable(content) else content
        if not isinstance(content, bytes | Path):
            is_image = isinstance(content, Image.Image)
            yield content if is_image else _of_array(name, np.asarray(content))
            return
        file = io.BytesIO(content) if isinstance(content, bytes) else content
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            opened = Image.open(file, formats=formats())
        with opened:
            if opened.width * opened.height > (Image.MAX_IMAGE_PIXELS or np.inf):
                raise ValueError(f"it has more than {Image.MAX_IMAGE_PIXELS:,} pixels")
            yield opened
    except (MemoryError, InputError):
        raise
    except Exception as error:  # Pillow's decoders report damage in many ways.
        unknown = isinstance(error, Image.UnidentifiedImageError)
        cause = "not a PNG, JPEG or like image" if unknown else getattr(error, "strerror", None)
        raise InputError(
            f"cannot read {name} ({cause or error}): convert, replace or remove it"
        ) from error
