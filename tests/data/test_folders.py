"""Folders of images and of idx files, and tensorflow-datasets."""

import itertools
import json
import os
import shutil
import sys

import numpy as np
import pytest
from PIL import Image

from cljax import InputError, data
from cljax.data.catalogue import tfds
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
        (lambda f: (f / "cat/new.ARW").write_bytes(b"?"), "new.ARW"),
        (lambda f: write(f, "cat/train/1.png", "cat/test/1.png"), "classes inside train and test"),
        (lambda f: (f / "cat/7.png").symlink_to(f / "gone"), "7.png"),
        (lambda f: (f / "owl").mkdir(), "owl holds no images"),
        (lambda f: write(f, "loose.png"), "loose.png is in no class"),
        (lambda f: (f / "fox").symlink_to(f / "gone"), "fox is a link to nothing"),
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


@pytest.mark.parametrize(
    "spoil", [lambda b: b[:-50], lambda b: b[:40] + bytes([b[40] ^ 1]) + b[41:]]
)
def test_a_tfrecord_file_that_is_cut_short_or_damaged_is_refused(tmp_path, spoil):
    shutil.unpack_archive(ROOT / "tests/data/tfds.zip", tmp_path)
    (path,) = tmp_path.glob("tfrecord/tiles/1.0.0/*train*")
    assert len(list(tfds._tf_records(path))) == 12
    path.write_bytes(spoil(path.read_bytes()))
    with pytest.raises(InputError, match="damaged or cut short"):
        list(tfds._tf_records(path))


@pytest.mark.slow
def test_a_set_in_parquet_as_other_platforms_prepare_it(tmp_path):
    from tensorflow_datasets.core.file_adapters import ParquetFileAdapter

    shutil.unpack_archive(ROOT / "tests/data/tfds.zip", tmp_path)
    folder = tmp_path / "tfrecord/tiles/1.0.0"
    for path in folder.glob("*.tfrecord-*"):
        records = enumerate(tfds._tf_records(path))
        ParquetFileAdapter.write_examples(
            folder / path.name.replace("tfrecord", "parquet"), records
        )
    info = folder / "dataset_info.json"
    info.write_text(info.read_text().replace("tfrecord", "parquet"))
    assert sorted(data.load(f"tfds:{folder}").x[:, 0, 0, 0]) == list(range(18))


def test_a_protobuf_that_is_too_old_gets_one_line(tmp_path, monkeypatch, capfd):
    (tmp_path / "tensorflow_metadata.py").write_text("raise RuntimeError('gencode is newer')")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(InputError, match="pip install --upgrade protobuf"):
        data.load("tfds:tiles")
    assert "Traceback" not in capfd.readouterr().err


@pytest.mark.parametrize("wrapped", [False, True])
def test_a_zip_reads_as_its_folder_does(folder, tmp_path_factory, wrapped):
    (folder / "cat/notes.txt").write_text("")
    (folder / "cat/0.cr3").write_text("It has a readable copy.")
    places = (folder.parent, folder.name) if wrapped else (folder,)
    archive = shutil.make_archive(tmp_path_factory.mktemp("zip") / "pets", "zip", *places)
    schema, [found] = data.read(archive)
    assert found.summary == data.load(folder).summary and found.class_names == ("cat", "dög")
    assert "1 .cr3, 1 .txt" in schema.describe()


@pytest.mark.parametrize("layout", ["{d}/{c}", "{s}/{d}/{c}", "{d}/{s}/{c}"])
def test_a_tree_of_domains_and_classes(tmp_path, layout):
    for d, c, s in itertools.product(("art", "photo"), ("cat", "dog"), ("train", "test")):
        write(tmp_path, f"{layout.format(d=d, c=c, s=s)}/{s}.png")
    schema, sets = data.read(tmp_path)
    assert schema.sizes == (("art", 2, 0, 2), ("photo", 2, 0, 2)) and "domains" in schema.describe()
    assert schema.class_names == ("cat", "dog") and bool(sets[0].split_made) == ("s" not in layout)
    write(tmp_path, f"{layout.format(d='art', c='owl', s='train')}/1.png")
    assert data.read(tmp_path, domain_folders=True)[0].counts == (4, 4, 1)
    with pytest.raises(InputError, match="holds the domains art, photo"):
        data.load(tmp_path, domain_folders=True)


@pytest.mark.parametrize(
    ("tested", "message"),
    [(("Cat", "dog"), "train split .* 'cat', and the test .* 'Cat'"), (("unknown",), "'unknown'")],
)
def test_a_test_folder_with_other_classes_is_named(tmp_path, tested, message):
    write(tmp_path, "train/cat/1.png", "train/dog/1.png", *(f"test/{n}/1.png" for n in tested))
    with pytest.raises(InputError, match=message):
        data.load(tmp_path, split_by="example")


def test_twelve_bits_in_sixteen_keep_their_levels_on_one_scale(tmp_path):
    levels = np.arange(192, dtype=np.uint16).reshape(12, 16)
    for stage, step in (("dim", 1), ("bright", 21)):
        for name in ("a/0.png", "a/1.png"):
            (tmp_path / stage / "a").mkdir(parents=True, exist_ok=True)
            Image.fromarray(levels * step).save(tmp_path / stage / name)
    schema, (dim, bright) = data.read([tmp_path / "dim", tmp_path / "bright"])
    np.testing.assert_allclose(dim.x[0, ..., 0], levels / 4095, rtol=1e-6)
    np.testing.assert_allclose(bright.x, 21 * dim.x, rtol=1e-6)
    np.testing.assert_array_equal(schema.inputs(tmp_path / "dim"), dim.x)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_names_that_are_not_utf8(tmp_path):
    odd = os.fsdecode(b"caf\xe9")
    write(tmp_path / odd, f"{odd}/{odd}.png", f"{odd}/2.png")
    schema, [found] = data.read(tmp_path / odd)
    assert found.name == schema.class_names[0] == "caf\\xe9"
    assert b"caf" in json.dumps(schema.to_json(), ensure_ascii=False).encode()


def test_a_column_of_image_paths(folder):
    rows = [f"{path.relative_to(folder)},{path.parent.name}" for path in sorted(folder.glob("*/*"))]
    (folder / "list.csv").write_text("\n".join(["file,kind", *rows]), "utf-8")
    assert data.load(folder / "list.csv").summary == data.load(folder).summary
    (folder / "cat/1.png").unlink()
    with pytest.raises(InputError, match=r"line 3 .* no file"):
        data.load(folder / "list.csv")
