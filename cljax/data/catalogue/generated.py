"""Data sets that are drawn on the spot, so that a first run needs no download.

Characters come from the DejaVu and STIX fonts that matplotlib ships. Each set is a pure function
of those fonts and of Pillow's renderer; results record its hash.
"""

import importlib.resources
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from cljax.data.datasets import Dataset, dataset

_SIDE = 28
_CANVAS = 48
_CLASSES = {"train": 200, "val": 40, "test": 60}
_PER_CLASS = 20
_DIGIT_FONTS = (
    "DejaVuSans",
    "DejaVuSans-Bold",
    "DejaVuSansMono",
    "DejaVuSerif",
    "DejaVuSerif-Italic",
    "STIXGeneral",
    "STIXGeneralBol",
    "STIXGeneralBolIta",
)
# Scripts and symbols that DejaVu Sans covers in full: Armenian, Georgian, Canadian syllabics,
# mathematical operators and miscellaneous symbols.
_GLYPH_RANGES = (
    (0x561, 0x587),
    (0x10D0, 0x10F1),
    (0x1401, 0x1408),
    (0x2200, 0x2212),
    (0x2220, 0x2290),
    (0x2600, 0x2668),
)


def digits() -> Dataset:
    """The ten digits in eight typefaces, distorted: 12,000 training and 2,000 test images."""
    rng = np.random.default_rng(0)
    faces = [_render("0123456789", font) for font in _DIGIT_FONTS]
    y = np.arange(14_000) % 10
    x = np.stack([_distort(rng, faces[rng.integers(len(faces))][label], 0.15) for label in y])
    split = np.repeat(["train", "test"], [12_000, 2_000])
    return dataset(x[..., None], y, split, name="digits")


def glyphs() -> Dataset:
    """A class is a character, in a random light colour on black."""
    rng = np.random.default_rng(1)
    characters = _characters(rng)
    ink = np.stack([_distort(rng, characters[label], 0.25) for label in _labels()])
    return _few_shot("glyphs", ink[..., None] * rng.uniform(0.3, 1, (len(ink), 1, 1, 3)))


def textures() -> Dataset:
    """A class is a pair of plane waves, in random phases and colours."""
    rng, y = np.random.default_rng(2), _labels()
    shape = (len(y), 2, 1, 1)
    angle = rng.uniform(0, np.pi, shape)[y] + rng.normal(0, 0.12, shape)
    frequency = rng.uniform(0.4, 1.8, shape)[y] * rng.normal(1, 0.08, shape)
    down, right = np.mgrid[:_SIDE, :_SIDE]
    phase = frequency * (np.cos(angle) * right + np.sin(angle) * down) + rng.uniform(0, 7, shape)
    waves = np.sin(phase).mean(1)[..., None]
    colours = rng.uniform(0.3, 1, (len(y), 1, 1, 3))
    return _few_shot("textures", 128 + 110 * waves * colours + rng.normal(0, 20, waves.shape))


def palettes() -> Dataset:
    """A class is an ink colour and a paper colour. The character is drawn at random."""
    rng, y = np.random.default_rng(3), _labels()
    characters = _characters(rng)
    shape = (2, len(y), 1, 1, 3)
    ink, paper = rng.uniform(30, 225, shape)[:, y] + rng.normal(0, 25, shape)
    chosen = rng.integers(len(characters), size=len(y))
    cover = np.stack([_distort(rng, characters[c], 0.25) for c in chosen])[..., None] / 255
    return _few_shot("palettes", cover * ink + (1 - cover) * paper)


def sinusoid() -> Dataset:
    """2,000 sine waves with 40 points each, drawn as Finn et al. (2017) do."""
    rng, groups = np.random.default_rng(4), np.arange(2000).repeat(40)
    amplitude, phase = rng.uniform((0.1, 0), (5, np.pi), (2000, 2)).T
    x = rng.uniform(-5, 5, len(groups))
    y = amplitude[groups] * np.sin(x - phase[groups])
    return dataset(x, y, name="sinusoid", regression=True, groups=groups, split_by="class")


def _labels() -> np.ndarray:
    return np.arange(sum(_CLASSES.values())).repeat(_PER_CLASS)


def _few_shot(name: str, x: np.ndarray) -> Dataset:
    y, class_split = _labels(), np.repeat(list(_CLASSES), list(_CLASSES.values()))
    return dataset(x.clip(0, 255).astype(np.uint8), y, class_split[y], name=name)


def _characters(rng: np.random.Generator) -> list[Image.Image]:
    codes = np.concatenate([np.arange(*bounds) for bounds in _GLYPH_RANGES])
    drawn = _render([chr(code) for code in rng.permutation(codes)], "DejaVuSans")
    return list({image.tobytes(): image for image in drawn}.values())  # No two classes look alike.


def _render(characters: Sequence[str], font_name: str) -> list[Image.Image]:
    """Each character, centred and scaled to one size."""
    path = importlib.resources.files("matplotlib") / "mpl-data/fonts/ttf" / f"{font_name}.ttf"
    font = ImageFont.truetype(str(path), 64, layout_engine=ImageFont.Layout.BASIC)
    images = []
    for character in characters:
        page = Image.new("L", (160, 160))
        ImageDraw.Draw(page).text((80, 80), character, 255, font, anchor="mm")
        left, top, right, bottom = page.getbbox() or (0, 0, 160, 160)
        x, y, half = (left + right) / 2, (top + bottom) / 2, 0.72 * max(right - left, bottom - top)
        square = page.crop((x - half, y - half, x + half, y + half))
        images.append(square.resize((_CANVAS, _CANVAS), Image.Resampling.LANCZOS))
    return images


def _distort(rng: np.random.Generator, image: Image.Image, strength: float) -> np.ndarray:
    """A random affine copy at 28x28."""
    matrix = (np.eye(2) + rng.uniform(-strength, strength, (2, 2))) * _CANVAS / _SIDE
    shift = _CANVAS / 2 - matrix.sum(1) * _SIDE / 2 + rng.uniform(-16, 16, 2) * strength
    affine = np.column_stack([matrix, shift]).ravel().tolist()
    return np.asarray(
        image.transform((_SIDE, _SIDE), Image.Transform.AFFINE, affine, Image.Resampling.BILINEAR)
    )
