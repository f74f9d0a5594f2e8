import gzip

import numpy as np
import pytest

from cljax import InputError, data

IMAGES = np.random.default_rng(0).integers(0, 256, (3, 28, 28), np.uint8)


def idx(array):
    return bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.tobytes()


def write_mnist(folder, suffix=".gz", encode=gzip.compress, dash="-"):
    folder.mkdir(parents=True, exist_ok=True)
    for part in ("train", "t10k"):
        (folder / f"{part}-images{dash}idx3-ubyte{suffix}").write_bytes(encode(idx(IMAGES)))
        labels = idx(np.uint8([7, 0, 9]))
        (folder / f"{part}-labels{dash}idx1-ubyte{suffix}").write_bytes(encode(labels))


def write_pack(folder, **changes):
    arrays = {
        "images": IMAGES[..., None],
        "labels": np.array([1, 0, 1]),
        "class_names": np.array(["a", "é"]),
        "class_split": np.array(["train", "test"]),
    } | changes
    np.savez(folder / "omniglot.npz", **{k: v for k, v in arrays.items() if v is not None})


@pytest.mark.parametrize(
    ("folder", "options"),
    [
        ("mnist", {}),
        ("mnist", {"encode": bytes}),
        ("mnist", {"encode": lambda b: gzip.compress(gzip.compress(b))}),
        ("MNIST/raw", {"suffix": "", "encode": bytes}),
        ("", {"suffix": "", "encode": bytes, "dash": "."}),
    ],
)
def test_mnist_reads_however_it_was_saved(tmp_path, folder, options):
    write_mnist(tmp_path / folder, **options)
    found = data.load("mnist", tmp_path)
    np.testing.assert_array_equal(found.x[3:, ..., 0], IMAGES)
    assert found.y.tolist() == [7, 0, 9] * 2 and found.split.tolist() == [0, 0, 0, 2, 2, 2]


@pytest.mark.parametrize(
    ("encode", "message"),
    [
        (lambda b: gzip.compress(b)[:-9], "cannot read"),
        (lambda b: b[:-1], "header says"),
        (lambda b: b"<html>", "not an idx file"),
        (lambda b: b"", "not an idx file"),
    ],
)
def test_a_damaged_idx_file_is_named(tmp_path, encode, message):
    write_mnist(tmp_path, encode=encode)
    with pytest.raises(InputError, match=message) as error:
        data.load("mnist", tmp_path)
    assert "-images-idx3" in str(error.value)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"images": IMAGES},
        {"images": np.asfortranarray(np.stack([IMAGES] * 3, -1))},
        {"labels": np.array([1.0, 0.0, 1.0])},
        {
            "class_names": np.array([b"a", "é".encode()]),
            "class_split": np.array([b"train", b"test"]),
        },
    ],
)
def test_a_pack_reads_however_it_was_saved(tmp_path, changes):
    write_pack(tmp_path, **changes)
    found = data.load("omniglot", tmp_path)
    np.testing.assert_array_equal(found.x, np.stack([IMAGES] * 3, -1))
    assert (found.class_names, found.split.tolist()) == (("a", "é"), [2, 0, 2])


def test_images_are_resized_and_stretched_one_by_one(tmp_path):
    ramp = np.broadcast_to(np.arange(32, dtype=np.uint8)[:, None, None], (32, 32, 3))
    write_pack(tmp_path, images=np.stack([ramp + 100, 2 * ramp, 0 * ramp]))
    x = data.load("omniglot", tmp_path).x
    assert x.shape == (3, 28, 28, 3) and x.max((1, 2, 3)).tolist() == [255, 255, 0]
    np.testing.assert_allclose(x[0, :, 0, 0], np.linspace(0, 255, 28), atol=8)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"class_split": None}, "lacks class_split"),
        ({"class_names": np.array(["a", None])}, "plain arrays"),
        ({"labels": np.array([0, 1, 2])}, "indices"),
        ({"labels": np.array([0, 1])}, "shapes"),
        ({"images": IMAGES / 255}, "uint8"),
    ],
)
def test_a_bad_pack_is_named_and_never_unpickled(tmp_path, changes, message):
    write_pack(tmp_path, **changes)
    with pytest.raises(InputError, match=message):
        data.load("omniglot", tmp_path)


def split_classes(dataset):
    return [set(dataset.y[dataset.split == split].tolist()) for split in range(3)]


@pytest.mark.parametrize("name", ["glyphs", "textures", "palettes"])
def test_generated_sets_have_disjoint_classes(name):
    train, val, test = split_classes(data.load(name))
    assert (len(train), len(val), len(test), len(train | val | test)) == (200, 40, 60, 300)


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("omniglot", [1028, 172, 423]),
        ("cifar_fs", [64, 16, 20]),
        ("mini_imagenet", [64, 16, 20]),
        ("vgg_flowers", [71, 15, 16]),
    ],
)
def test_real_sets_are_split_by_class_in_the_standard_way(data_dir, name, sizes):
    classes = split_classes(data.load(name, data_dir))
    assert [len(split) for split in classes] == sizes and len(set.union(*classes)) == sum(sizes)


def test_real_sets_that_are_split_by_image(data_dir):
    mnist, cifar = data.load("mnist", data_dir), data.load("cifar100", data_dir)
    assert np.bincount(mnist.y[mnist.split == 2])[:3].tolist() == [980, 1135, 1032]
    assert np.bincount(mnist.split).tolist() == [60_000, 0, 10_000]
    assert [len(split) for split in split_classes(cifar)] == [100, 0, 100]


@pytest.mark.slow
def test_the_schemas_of_banking77_pacs_and_electricity_need_no_flag(data_dir):
    banking, pacs = (data.survey(f"{data_dir}/{name}") for name in ("banking77", "pacs"))
    assert banking.sizes == (("banking77", 10_003, 0, 3080),) and len(banking.class_names) == 77
    assert (banking.label, banking.modality) == ("category", "text")
    assert [sum(size[1:]) for size in pacs.sizes] == [2048, 2344, 1670, 3929]
    assert len(pacs.class_names) == 7 and pacs.shape == (112, 112, 3)
    rows = np.loadtxt(f"{data_dir}/electricity.csv", delimiter=",", skiprows=1)
    found = data.load("electricity", data_dir, ordered=True)
    np.testing.assert_array_equal(np.c_[found.x, found.y], rows.astype(np.float32))
