"""Folders of images and of idx files, and tensorflow-datasets."""

import shutil
import sys

import numpy as np
import pytest
from PIL import Image

from cljax import InputError, data
from tests.data.test_named import idx, write_mnist
from tests.helpers import ROOT

PICTURE = np.kron(np.uint8([[0, 255, 51], [102, 204, 0]]), np.ones((4, 4), np.uint8))


def write(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(PICTURE).save(folder / name)


@pytest.fixture
def folder(tmp_path):
    write(tmp_path, *(f"{label}/{n}.png" for label in ("cat", "dög") for n in range(3)))
    return tmp_path


def turned(path):
    exif = Image.Exif()
    exif[274] = 6
    Image.fromarray(np.rot90(PICTURE)).save(path, exif=exif)


def ink_on_nothing(path):
    Image.fromarray(np.dstack([0 * PICTURE, 255 - PICTURE])).save(path)


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("0.PNG", lambda path: Image.fromarray(PICTURE).convert("RGB").save(path)),
        ("0.gif", lambda path: Image.fromarray(PICTURE).convert("P").save(path)),
        ("0.tif", lambda path: Image.fromarray(PICTURE).convert("CMYK").save(path)),
        ("0.png", lambda path: Image.fromarray(PICTURE.astype("u2") * 257).save(path)),
        ("0.pgm", lambda path: Image.fromarray(PICTURE.astype("u2") * 257).save(path)),
        ("0.jpg", lambda path: Image.fromarray(PICTURE).save(path, "png")),
        ("0.png", turned),
        ("0.png", ink_on_nothing),
    ],
)
def test_an_image_reads_the_same_in_any_mode_and_among_stray_files(folder, name, save):
    (folder / "cat/0.png").unlink()
    save(folder / "cat" / name)
    for stray in (".DS_Store", "cat/Thumbs.db", "cat/._0.png", "README.txt", "__MACOSX/cat/1.png"):
        (folder / stray).parent.mkdir(parents=True, exist_ok=True)
        (folder / stray).write_bytes(b"junk")
    found = data.load(folder)
    np.testing.assert_array_equal(found.x, np.broadcast_to(PICTURE[..., None], (6, 8, 12, 1)))
    assert found.class_names == ("cat", "dög") and found.y.tolist() == [0, 0, 0, 1, 1, 1]


def test_an_odd_size_is_scaled_and_cropped_to_the_usual_one(folder):
    wide = np.pad(PICTURE.repeat(3, 0).repeat(3, 1), ((0, 0), (9, 9)), "edge")
    Image.fromarray(wide).save(folder / "cat/0.png")
    assert abs(data.load(folder).x[0, ..., 0] - PICTURE.astype(int)).mean() < 8
    assert data.load(folder, image_size=4).x.shape == (6, 4, 4, 1)


def test_split_folders_and_nested_classes(tmp_path):
    write(tmp_path, "Train/a/x/1.png", "Train/a/y/1.png", "val/a/x/1.png", "Train/b/x/1.png")
    with pytest.raises(InputError, match="--class-depth"):
        data.load(tmp_path)
    assert data.load(tmp_path, class_depth=1).class_names == ("a", "b")
    found = data.load(tmp_path, class_depth=2)
    assert found.class_names == ("a/x", "a/y", "b/x") and found.split.tolist() == [0, 0, 0, 2]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda f: (f / "cat/1.png").write_bytes((f / "cat/1.png").read_bytes()[:60]), "cat/1.png"),
        (lambda f: (f / "cat/new.heic").write_bytes(b"?"), "new.heic"),
        (lambda f: (f / "cat/7.png").symlink_to(f / "gone"), "7.png"),
        (lambda f: (f / "owl").mkdir(), "owl holds no images"),
        (lambda f: write(f, "loose.png"), "loose.png is in no class"),
        (lambda f: (f / "cat/again").symlink_to(f), "already read"),
        (lambda f: [shutil.rmtree(path) for path in f.iterdir()], "holds neither"),
        (lambda f: Image.new("1", (10_000, 10_000)).save(f / "cat/vast.png"), "vast.png"),
    ],
)
def test_a_bad_folder_is_named(folder, spoil, message):
    spoil(folder)
    with pytest.raises(InputError, match=message):
        data.load(folder)


def test_a_folder_of_idx_files(tmp_path):
    write_mnist(tmp_path)
    found = data.load(tmp_path)
    assert found.class_names == ("0", "7", "9") and found.split.tolist() == [0, 0, 0, 2, 2, 2]
    (tmp_path / "t10k-labels-idx1-ubyte.gz").write_bytes(idx(np.uint8([1])))
    with pytest.raises(InputError, match="has 3 images"):
        data.load(tmp_path)


@pytest.mark.parametrize("form", ["array_record", "tfrecord"])
def test_a_set_that_tensorflow_datasets_prepared(form, tmp_path, monkeypatch):
    shutil.unpack_archive(ROOT / "tests/data/tfds.zip", tmp_path)
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / form))
    found = data.load("tfds:tiles" if form == "tfrecord" else f"tfds:{tmp_path / form}/tiles/1.0.0")
    numbers = found.x[:, 0, 0, 0]
    assert sorted(numbers) == list(range(18)) and found.x.shape == (18, 6, 5, 3)
    assert [found.class_names[y] for y in found.y] == [
        ("owl", "ant", "cat")[n % 3] for n in numbers
    ]
    assert (found.split == 2 * (numbers >= 12)).all() and "tensorflow" not in sys.modules


def test_a_tfrecord_file_that_is_cut_short_is_refused(tmp_path):
    shutil.unpack_archive(ROOT / "tests/data/tfds.zip", tmp_path)
    (path,) = tmp_path.glob("tfrecord/tiles/1.0.0/*train*")
    path.write_bytes(path.read_bytes()[:-50])
    with pytest.raises(InputError, match="cut short"):
        data.load(f"tfds:{path.parent}")
