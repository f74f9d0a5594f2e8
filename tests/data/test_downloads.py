"""The real download and preparation code, against a server on loopback."""

import hashlib
import http.server
import importlib.util
import io
import shutil
import tarfile
import threading
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from cljax import InputError, data, progress
from cljax.data.catalogue import downloads, papers
from tests.data.test_named import IMAGES, write_mnist


@pytest.fixture
def serve(monkeypatch):
    """Publishes files as a data set's. Its first mirror answers as `first` says."""
    pages, asked = {}, []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            status, content, length = pages.get(self.path, (404, b"", 0))
            if status == 200 and (wanted := self.headers["Range"]) and publish.ranges:
                start = int(wanted.removeprefix("bytes=").removesuffix("-"))
                asked[-1], status = (self.path, start), 206
                content, length = content[start:], length - start
            self.send_response(status)
            self.send_header("Content-Length", length)
            self.end_headers()
            self.wfile.write(content)

        def log_message(self, *_):
            pass

    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    address = f"http://127.0.0.1:{server.server_port}"
    for name in list(downloads.SOURCES):
        monkeypatch.delitem(downloads.SOURCES, name)
    monkeypatch.delenv("CLJAX_OFFLINE")
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    def publish(name, files, first=lambda content: (200, content, len(content)), second=True):
        sums = {file: hashlib.sha256(content).hexdigest() for file, content in files.items()}
        source = downloads.Source((f"{address}/first/", f"{address}/{name}/"), sums)
        monkeypatch.setitem(downloads.SOURCES, name, source)
        for file, content in files.items():
            pages[f"/first/{file}"] = first(content)
            pages[f"/{name}/{file}"] = (200, content, len(content)) if second else (500, b"", 0)
        return asked

    publish.address, publish.pages, publish.ranges = address, pages, True
    monkeypatch.setattr(downloads, "_PAUSES", (0, 0, 0))
    yield publish
    server.shutdown()
    server.server_close()


@pytest.fixture
def mnist(tmp_path):
    write_mnist(tmp_path / "published")
    return {path.name: path.read_bytes() for path in (tmp_path / "published").iterdir()}


def tarred(files):
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w:gz") as archive:
        for name, member in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(member)
            archive.addfile(entry, io.BytesIO(member))
    return content.getvalue()


FAULTS = {
    "a web page": lambda content: (200, b"<html>", 6),
    "half a file": lambda content: (200, content[:20], len(content)),
    "an error": lambda content: (503, b"", 0),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_bad_mirror_leaves_no_named_file_and_the_next_is_tried(serve, mnist, tmp_path, fault):
    serve("fashion_mnist", mnist, FAULTS[fault], second=False)
    with pytest.raises(InputError, match=r"fashion_mnist/train.* is missing.* put http.*gz there"):
        data.load("fashion_mnist", tmp_path / "data")
    assert not [path for path in (tmp_path / "data").rglob("[!.]*") if path.is_file()]
    asked = serve("fashion_mnist", mnist, FAULTS[fault])
    np.testing.assert_array_equal(
        data.load("fashion_mnist", tmp_path / "data").x[:3, ..., 0], IMAGES
    )
    asked.clear()
    data.load("fashion_mnist", tmp_path / "data")
    assert not asked


def test_the_users_mirror_serves_even_offline_into_the_default_cache(
    serve, mnist, tmp_path, monkeypatch
):
    asked = serve("mnist", mnist)
    monkeypatch.delenv("CLJAX_DATA", raising=False)
    for name, value in (
        ("CLJAX_OFFLINE", 1),
        ("CLJAX_MIRROR", serve.address),
        ("XDG_CACHE_HOME", tmp_path),
    ):
        monkeypatch.setenv(name, str(value))
    assert len(data.load("mnist").x) == 6 and sorted(asked) == sorted(f"/mnist/{f}" for f in mnist)
    assert len(list(tmp_path.glob("cljax/data/mnist/*.gz"))) == 4


def test_cifars_binary_archive_gives_both_of_its_data_sets(serve, tmp_path):
    x = np.random.default_rng(0).integers(0, 256, (6, 3, 32, 32), np.uint8)
    rows = np.hstack([np.uint8([[9, 0], [9, 1], [9, 2]] * 2), x.reshape(6, -1)])
    files = {"train.bin": rows[:3].tobytes(), "test.bin": rows[3:].tobytes()}
    files["fine_label_names.txt"] = b"apple\nbaby\nbeaver\n\n"
    archive = tarred({f"cifar-100-binary/{name}": content for name, content in files.items()})
    asked = serve("cifar_fs", {"cifar-100-binary.tar.gz": archive})
    by_image, by_class = data.load("cifar100", tmp_path), data.load("cifar_fs", tmp_path)
    np.testing.assert_array_equal(by_image.x, np.moveaxis(x, 1, 3))
    assert (by_image.split.tolist(), by_class.split.tolist()) == ([0, 0, 0, 2, 2, 2], [0, 2, 1] * 2)
    assert len(asked) == 1 and np.load(tmp_path / "cifar_fs.npz")["format"] == 1
    np.savez(tmp_path / "cifar_fs.npz", format=2)
    with pytest.raises(InputError, match="upgrade cljax"):
        data.load("cifar_fs", tmp_path)


def test_the_addresses_and_checksums_are_those_of_tensorflow_datasets():
    package = Path(importlib.util.find_spec("tensorflow_datasets").origin).parent
    lists = (*package.glob("url_checksums/*.txt"), *package.glob("datasets/*/checksums.tsv"))
    shipped = {
        tuple(line.split()[:3:2]) for path in lists for line in path.read_text("utf-8").splitlines()
    }
    for name in set(downloads.SOURCES) - {"banking77", "electricity"}:
        source = downloads.SOURCES[name]
        assert {(source.mirrors[0] + file, sha) for file, sha in source.files.items()} <= shipped


CONTENT = np.random.default_rng(0).bytes(2**18)


@pytest.mark.parametrize("ranges", [True, False])
def test_a_cut_download_goes_on_where_it_stopped(serve, tmp_path, ranges, capsys, monkeypatch):
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_LINES", 0)
    serve("a", {"f": CONTENT}, lambda content: (200, content[: 2**17], len(content)), second=False)
    with pytest.raises(InputError, match=r"was cut.*HTTP 500.* go on from 0\.1 MB"):
        downloads.fetched("a", "f", tmp_path)
    asked, serve.ranges = serve("a", {"f": CONTENT}), ranges
    asked.clear()
    assert downloads.fetched("a", "f", tmp_path).read_bytes() == CONTENT
    assert asked == [("/first/f", 2**17) if ranges else "/first/f"]
    assert "262,144 of 262,144" in capsys.readouterr().err


def test_a_busy_server_is_asked_again_and_a_missing_page_is_not(serve, tmp_path, monkeypatch):
    asked = serve("a", {"f": CONTENT}, lambda content: (404, b"", 0), second=False)

    def pause(_):
        if asked.count("/a/f") == 2:
            serve.pages["/a/f"] = (200, CONTENT, len(CONTENT))

    monkeypatch.setattr(downloads, "time", mock.Mock(sleep=pause))
    assert downloads.fetched("a", "f", tmp_path).read_bytes() == CONTENT
    assert asked == ["/first/f", "/a/f", "/a/f", "/a/f"]


def test_a_missing_mini_imagenet_is_noticed_before_any_download(serve, tmp_path):
    asked = serve("cifar_fs", {"cifar-100-binary.tar.gz": CONTENT})
    with pytest.raises(InputError, match="--domains cifar_fs,vgg_flowers"):
        data.read(["cifar_fs", "mini_imagenet", "vgg_flowers"], tmp_path)
    assert not asked


def test_banking77_and_electricity_are_fetched_by_name(serve, tmp_path):
    serve("electricity", {"elec.csv": b"a,class\n1,0\n2,1\n"})
    serve(
        "banking77", dict.fromkeys(("train.csv", "test.csv"), b"text,category\nmy card is late,a\n")
    )
    assert data.load("electricity", tmp_path, ordered=True).x.tolist() == [[1], [2]]
    assert data.survey("banking77", tmp_path, text_column="text").sizes == (("banking77", 1, 0, 1),)


def test_mini_imagenet_says_how_to_lay_it_out(tmp_path):
    with pytest.raises(InputError, match=r"terms forbid.*train\.csv"):
        data.load("mini_imagenet", tmp_path)


@pytest.mark.parametrize("name", ["omniglot", "vgg_flowers", "mini_imagenet"])
def test_published_files_give_the_pixels_and_splits_of_the_reference_packs(
    data_dir, serve, tmp_path, name
):
    samples = Path(data_dir, "native-samples", name)
    if not samples.exists():
        pytest.skip("the data folder has no native-samples")
    if name == "omniglot":
        parts = ("images_background", "images_evaluation")
        zips = [Path(shutil.make_archive(tmp_path / p, "zip", samples, p)) for p in parts]
        serve(name, {path.name: path.read_bytes() for path in zips})
    elif name == "vgg_flowers":
        archive = tarred({f"jpg/{p.name}": p.read_bytes() for p in samples.glob("jpg/*")})
        labels = (samples / "imagelabels.mat").read_bytes()
        serve(name, {"102flowers.tgz": archive, "imagelabels.mat": labels})
    else:
        shutil.copytree(samples, tmp_path / name)
    data.load(name, tmp_path)
    ours, reference = (dict(np.load(Path(root, f"{name}.npz"))) for root in (tmp_path, data_dir))
    rows = {file: row for row, file in enumerate(reference["source_files"])}
    pairs = [(own, rows[file]) for own, file in enumerate(ours["source_files"]) if file in rows]
    own, theirs = np.array(pairs).T
    assert len(pairs) > 5 and len(set(ours["class_split"])) == 3
    np.testing.assert_allclose(ours["images"][own], reference["images"][theirs].astype(int), atol=2)
    assert (
        ours["class_split"][ours["labels"][own]]
        == reference["class_split"][reference["labels"][theirs]]
    ).all()


def test_the_class_splits_are_the_standard_ones(data_dir):
    for name, parts, val, test in (
        (
            "omniglot",
            lambda _, n: {n, n.split("/")[0]},
            papers._OMNIGLOT_VAL,
            papers._OMNIGLOT_TEST,
        ),
        ("cifar_fs", lambda _, n: {n}, papers._CIFAR_VAL, papers._CIFAR_TEST),
        ("vgg_flowers", lambda i, _: {i + 1}, papers._FLOWERS_VAL, papers._FLOWERS_TEST),
    ):
        pack = np.load(Path(data_dir, f"{name}.npz"))
        found = [papers._split(parts(i, n), val, test) for i, n in enumerate(pack["class_names"])]
        assert found == pack["class_split"].tolist()
