"""Fetching the papers' data. Checksums and first addresses are tensorflow-datasets'."""

import logging
import os
import sys
from dataclasses import dataclass
from pathlib import Path

from cljax.checks import InputError


@dataclass(frozen=True)
class Source:
    """Some mirrors, and the SHA-256 of each file that they all hold."""

    mirrors: tuple[str, ...]
    files: dict[str, str]


SOURCES = {
    "mnist": Source(
        (
            "https://storage.googleapis.com/cvdf-datasets/mnist/",
            "https://ossci-datasets.s3.amazonaws.com/mnist/",
        ),
        {
            "t10k-images-idx3-ubyte.gz": (
                "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6"
            ),
            "t10k-labels-idx1-ubyte.gz": (
                "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6"
            ),
            "train-images-idx3-ubyte.gz": (
                "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609"
            ),
            "train-labels-idx1-ubyte.gz": (
                "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c"
            ),
        },
    ),
    "fashion_mnist": Source(
        (
            "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
            "https://github.com/zalandoresearch/fashion-mnist/raw/master/data/fashion/",
        ),
        {
            "t10k-images-idx3-ubyte.gz": (
                "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073"
            ),
            "t10k-labels-idx1-ubyte.gz": (
                "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5"
            ),
            "train-images-idx3-ubyte.gz": (
                "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84"
            ),
            "train-labels-idx1-ubyte.gz": (
                "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845"
            ),
        },
    ),
    "cifar_fs": Source(
        ("https://www.cs.toronto.edu/~kriz/",),
        {
            "cifar-100-binary.tar.gz": (
                "58a81ae192c23a4be8b1804d68e518ed807d710a4eb253b1f2a199162a40d8ec"
            ),
        },
    ),
    "omniglot": Source(
        (
            "https://github.com/brendenlake/omniglot/raw/master/python/",
            "https://raw.githubusercontent.com/brendenlake/omniglot/master/python/",
        ),
        {
            "images_background.zip": (
                "ad41ab679c8b5d90b271ef46be6987cc81211774a695c29dcc5367b2b26ee640"
            ),
            "images_evaluation.zip": (
                "1f61a8f3366785b057fc117d9228e78a16e3d976c8953b2a10fcc74cf0609cee"
            ),
        },
    ),
    "vgg_flowers": Source(
        ("https://www.robots.ox.ac.uk/~vgg/data/flowers/102/",),
        {
            "102flowers.tgz": ("2d01ecc807db462958cfe3d92f57a8c252b4abd240eb955770201e45f783b246"),
            "imagelabels.mat": ("4903e94206bac23bf772aadf06451916df56b58fc483a62db32a97b82656651d"),
        },
    ),
}
_TIMEOUT_SECONDS = 30


def fetched(name: str, file: str, root: Path) -> Path:
    """`root/name/file`, downloaded if it is not there. It gets its name once its checksum holds.

    `CLJAX_MIRROR` is an address to try first, laid out as `root` is. `CLJAX_OFFLINE` forbids
    the public ones.
    """
    import pooch  # Slow to import, and only needed once.

    source, path = SOURCES[name], root / name / file
    checksum = source.files[file]
    if path.is_file():
        if pooch.file_hash(str(path)) != checksum:
            raise InputError(f"{path} fails its checksum: delete it, and it will be fetched again")
        return path
    mirrors = [] if os.environ.get("CLJAX_OFFLINE") else list(source.mirrors)
    if own := os.environ.get("CLJAX_MIRROR"):
        mirrors.insert(0, f"{own.rstrip('/')}/{name}/")
    pooch.get_logger().setLevel(logging.ERROR)
    failures = []
    for mirror in mirrors:
        print(f"downloading {mirror}{file} to {path.parent}", file=sys.stderr)
        downloader = pooch.HTTPDownloader(progressbar=sys.stderr.isatty(), timeout=_TIMEOUT_SECONDS)
        try:
            pooch.retrieve(mirror + file, checksum, file, path.parent, downloader=downloader)
            return path
        except (OSError, ValueError) as error:
            cause = "wrong checksum" if "SHA256" in str(error) else type(error).__name__
            failures.append(f"{mirror}: {getattr(error, 'strerror', None) or cause}")
    causes = "; ".join(failures) or "CLJAX_OFFLINE is set"
    raise InputError(
        f"{path} is missing, and cannot be downloaded ({causes}): "
        f"put {source.mirrors[0]}{file} there, or correct --data-dir"
    )
