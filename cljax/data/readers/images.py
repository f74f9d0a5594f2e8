"""Decoding images of mixed sizes and modes into one array."""

import collections
import contextlib
import io
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

from cljax.checks import InputError
from cljax.data import arrays, limits

Encoded = tuple[object, Path | bytes]
"""What to call an image in an error, and its file or its contents."""

SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".jfif", ".jpe", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif"),
    *(".pbm", ".pgm", ".ppm", ".pnm", ".jp2"),
    *(
        ".heic",
        ".heif",
        ".dcm",
        ".dng",
        ".cr2",
        ".nef",
        ".svg",
    ),  # Refused, rather than passed over.
)
# Some of Pillow's other formats start outside programs.
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "PPM", "JPEG2000")
_LARGEST_KEPT = 128
_DEFAULT_SIDE = 64


def stacked(name: object, images: Sequence[Encoded], side: int = 0) -> np.ndarray:
    """Images as bytes [N, H, W, 1 or 3], with one channel if all are grey.

    Args:
        side: The height and width. With 0, the size that most images have is kept if it is at
            most 128 a side, and otherwise it is 64.
    """
    sizes: collections.Counter[tuple[int, int]] = collections.Counter()
    channels = 1
    for image in images:
        with _opened(image) as opened:
            turned = opened.getexif().get(ExifTags.Base.Orientation, 1) in (5, 6, 7, 8)
            sizes[opened.size if turned else opened.size[::-1]] += 1
            channels = channels if Image.getmodebase(opened.mode) == "L" else 3
    size, count = sizes.most_common(1)[0]
    if side or max(size) > _LARGEST_KEPT or 2 * count <= len(images):
        size = (side or _DEFAULT_SIDE,) * 2
    x, coloured = limits.allocate(name, (len(images), *size, channels), np.uint8), False
    for row, image in enumerate(images):
        x[row] = decoded(image, size, channels)
        coloured = coloured or bool((x[row] != x[row, ..., :1]).any())
    return x if coloured or channels == 1 else arrays.mapped(str(name), x, lambda p: p[..., :1])


def decoded(image: Encoded, size: tuple[int, int], channels: int) -> np.ndarray:
    """One image [H, W, C], upright, with anything transparent over white."""
    with _opened(image) as opened:
        picture = ImageOps.exif_transpose(opened)
        if picture.mode.startswith("I;16") or (picture.mode, opened.format) == ("I", "PPM"):
            picture = Image.fromarray(np.rint(np.asarray(picture) / 257).astype(np.uint8))
        if picture.mode in ("I", "F"):
            raise ValueError("its 32-bit values have no known range")
        if picture.has_transparency_data:
            white = Image.new("RGBA", picture.size, "white")
            picture = Image.alpha_composite(white, picture.convert("RGBA"))
        picture = _fitted(picture.convert("RGB" if channels == 3 else "L"), size)
    return np.asarray(picture).reshape(*size, channels)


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


def _fitted(picture: Image.Image, size: tuple[int, int]) -> Image.Image:
    """Scales a picture until it just covers `size`, and keeps the middle."""
    scale = max(size[0] / picture.height, size[1] / picture.width)
    width, height = round(picture.width * scale), round(picture.height * scale)
    left, top = (width - size[1]) // 2, (height - size[0]) // 2
    scaled = picture.resize((width, height), Image.Resampling.LANCZOS)
    return scaled.crop((left, top, left + size[1], top + size[0]))


@contextlib.contextmanager
def _opened(image: Encoded) -> Iterator[Image.Image]:
    name, content = image
    Image.init()
    formats = [known for known in _FORMATS if known in Image.OPEN]
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error", Image.DecompressionBombWarning)
            file = io.BytesIO(content) if isinstance(content, bytes) else content
            with Image.open(file, formats=formats) as opened:
                yield opened
    except MemoryError:
        raise
    except Exception as error:  # Pillow's decoders report damage in many ways.
        cause = (
            "not a PNG, JPEG or like image"
            if isinstance(error, Image.UnidentifiedImageError)
            else error
        )
        raise InputError(f"cannot read {name} ({cause}): convert, replace or remove it") from error
