"""The kinds of input that an encoder takes, and users' own functions."""

import io
import tracemalloc

import numpy as np
import pytest
from PIL import ExifTags, Image

from cljax import InputError, encoders
from cljax.data.readers.images import stacked


def saved(path, picture, **options):
    picture = Image.fromarray(picture) if isinstance(picture, np.ndarray) else picture
    picture.save(path, **options)
    return path


def test_every_kind_of_input_gives_the_same_pixels(vit, images, tmp_path):
    path = saved(tmp_path / "a.png", images[0])
    with Image.open(path) as lazy:
        kinds = [path, str(path), path.read_bytes(), images[0], lambda: Image.fromarray(images[0])]
        prepared = vit.prepare(iter(kinds + [lazy] * 20))
    assert prepared.shape == (25, 16, 16, 3) and prepared.dtype == np.uint8
    assert (prepared == vit.prepare(images[:1])).all()
    np.testing.assert_array_equal(vit(np.array([str(path)])), vit(images[:1]))


def test_grey_16_bit_transparent_and_turned_images(vit, images, tmp_path):
    colour, grey = images[0], images[0, ..., 0]
    alpha = np.where(grey > 128, 255, 0).astype(np.uint8)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    as_rgb, over_white = np.dstack([grey] * 3), np.where(alpha[..., None], colour, np.uint8(255))
    pairs = [
        (grey, as_rgb),
        (grey[..., None], as_rgb),
        (saved(tmp_path / "deep.png", grey.astype(np.uint16) * 257), as_rgb),
        (np.dstack([colour, alpha]), over_white),
        (saved(tmp_path / "clear.png", np.dstack([colour, alpha])), over_white),
        (saved(tmp_path / "turned.png", np.rot90(colour), exif=exif), colour),
    ]
    given, meant = zip(*pairs, strict=True)
    np.testing.assert_array_equal(vit.prepare(given), vit.prepare(meant))
    np.testing.assert_array_equal(vit.prepare(grey[None]), vit.prepare([as_rgb]))


def test_a_long_strip_keeps_its_middle_without_being_enlarged_whole(vit):
    strip = np.zeros((1, 2_000_000), np.uint8)
    strip[:, 999_990:1_000_010] = 200
    assert (vit.prepare([strip, strip.T, np.full((1, 1), 200, np.uint8)]) == 200).all()


def test_photographs_are_streamed(vit):
    made = []

    def photograph():
        made.append(1)
        return np.zeros((300, 400, 3), np.uint8)

    vit([photograph] * 300)
    tracemalloc.start()
    vit([photograph] * 300)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(made) == 600 and peak < 300 * 300 * 400 * 3 / 6


def test_an_unreadable_image_is_named_or_reported_and_passed_over(vit, images, tmp_path):
    good = saved(tmp_path / "good.png", images[0])
    (tmp_path / "text.png").write_text("no image")
    (tmp_path / "copy.png").write_text("no image")
    (tmp_path / "cut.png").write_bytes(good.read_bytes()[:200])
    floats = io.BytesIO()
    Image.new("F", (4, 4)).save(floats, "TIFF")
    bad = {
        "text.png .not a PNG": tmp_path / "text.png",
        "copy.png .not a PNG": tmp_path / "copy.png",
        "cut.png .*truncated": tmp_path / "cut.png",
        "gone.png .No such file": tmp_path / "gone.png",
        r"image \d .its 32-bit": floats.getvalue(),
        r"image \d .it is float64": np.zeros((4, 4)),
        r"image \d .it has no pixels": np.zeros((0, 4), np.uint8),
    }
    for message, image in bad.items():
        with pytest.raises(InputError, match=f"^cannot read .*{message}.*remove it$"):
            vit([good, image])

    means = encoders.from_function(
        lambda batch: [x.mean((0, 1)) for x in batch], modality="image", name="means"
    )
    for encoder in (vit, encoders.cached(vit, tmp_path), means):
        errors = {}
        found = encoder([*bad.values(), good], on_error=errors.__setitem__)
        assert sorted(errors) == list(range(7)) and "copy.png" in str(errors[1])
        assert np.isnan(found[:7]).all()
        np.testing.assert_allclose(found[7], encoder([good])[0], atol=1e-5)


@pytest.mark.parametrize(
    ("which", "inputs", "message"),
    [
        ("bert", "one text", "put it in a list"),
        ("bert", ["fine", None], "input 1 is of type NoneType"),
        ("bert", np.zeros((2, 3)), "input 0 is of type ndarray"),
        ("bert", ["caf\udce9"], "text 0 is not valid Unicode"),
        ("vit", "photo.jpg", "put it in a list"),
        ("vit", Image.new("RGB", (4, 4)), "put it in a list"),
        ("vit", np.zeros((2, 8, 8, 3)), "not float64 .* from 0 to 255"),
        ("vit", np.zeros((2, 3, 8, 8), np.uint8), r"channels\], not uint8 \[2, 3, 8, 8\]"),
        ("vit", np.zeros((8, 8, 3), np.uint8), r"not uint8 \[8, 8, 3\]"),
    ],
)
def test_inputs_of_the_wrong_kind(request, which, inputs, message):
    with pytest.raises(InputError, match=message):
        request.getfixturevalue(which)(inputs)


def test_apply_refuses_inputs_that_were_not_prepared(vit, bert, images):
    for encoder, x in ((vit, images), (bert, images), (bert, np.zeros((2, 101), int))):
        with pytest.raises(InputError, match=r"encoder\.prepare"):
            encoder.apply(encoder.weights, x)


def test_a_function_gets_batches_of_decoded_images(images, tmp_path):
    shapes = []

    def means(batch):
        shapes.append(np.shape(batch))
        return np.mean(batch, axis=(1, 2))

    inputs = [saved(tmp_path / "a.png", images[0]), *images[1:]]
    whole = encoders.from_function(means, modality="image", name="means", batch_size=3)
    np.testing.assert_allclose(whole(inputs), images.mean((1, 2)), rtol=1e-6)
    cropped = encoders.from_function(means, modality="image", name="means", image_size=24)
    np.testing.assert_allclose(cropped(inputs), images[:, :, 3:27].mean((1, 2)), rtol=1e-6)
    assert shapes[1:3] == [(3, 24, 30, 3), (1, 24, 30, 3)] and shapes[4] == (4, 24, 24, 3)
    assert (whole.modality, whole.size) == ("image", 3) and whole.record != cropped.record
    with pytest.raises(InputError, match="cannot be tuned or exported"):
        whole.prepare(inputs)
    with pytest.raises(InputError, match="make it again"):
        encoders.from_record(whole.record)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda texts: [1.0] * len(texts), r"gave the shape \[1\]"),
        (lambda texts: [[1.0]], r"shape \[1, 1\]: make it return numbers \[2, 1\]"),
        (lambda texts: [[0] * len(text) for text in texts], "gave no array"),
        (lambda texts: [[np.inf if text == "b" else 0] for text in texts], "text 1 .*not finite"),
    ],
)
def test_a_function_that_returns_something_else(function, message):
    with pytest.raises(InputError, match=message):
        encoders.from_function(function, modality="text", name="mine")(["aa", "b"])


@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_a_turned_tiff_gives_what_the_same_jpeg_gives(vit, images, mode, tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    jpeg, tiff = tmp_path / "a.jpg", tmp_path / "a.tif"
    Image.fromarray(images[0]).convert(mode).save(jpeg, exif=exif)
    with Image.open(jpeg) as decoded:
        Image.fromarray(np.asarray(decoded)).save(tiff, exif=exif)
    with Image.open(tiff) as lazy:
        assert (vit.prepare([tiff, tiff.read_bytes(), lazy]) == vit.prepare([jpeg])).all()
    plain = [stacked("photographs", [(path, path)]) for path in (tiff, jpeg)]
    assert plain[0].shape[1:3] == (30, 24)
    np.testing.assert_array_equal(*plain)
