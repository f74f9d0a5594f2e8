"""Fetches the named data sets' files, and resumes a download that was cut.

The images' checksums and first addresses are tensorflow-datasets'.
"""

import hashlib
import os
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cljax import progress
from cljax.checks import InputError
from cljax.io import atomic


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
    "banking77": Source(
        (
            "https://raw.githubusercontent.com/PolyAI-LDN/task-specific-datasets/"
            "57ec275d8078af65b7731c2a98be812d844a6d6b/banking_data/",
        ),
        {
            "train.csv": "b06e26ac675513959a63135f11b94ea7786ed02da65db93a5650d8838cbc664b",
            "test.csv": "d12d6e3bc4c3103966ae786dc435913c0c563dfa328f5a3646d0e62cfeeb474d",
        },
    ),
    "electricity": Source(
        ("https://raw.githubusercontent.com/scikit-multiflow/streaming-datasets/f1eb9f06/",),
        {"elec.csv": "cdf901433885f29eca6911f70c0eeafb50d90596c879c30c5b99f5a2e8e734ff"},
    ),
}
_TIMEOUT_SECONDS = 30
_PAUSES = (0.0, 1.0, 2.0, 4.0)
"""The seconds before each try. A try that brings new bytes does not count."""
_PASSING = (408, 429, 500, 502, 503, 504)


def fetched(name: str, file: str, root: Path) -> Path:
    """`root/name/file`, downloaded if it is not there. It gets its name once its checksum holds.

    What an interrupted download brought is kept beside it, and the next goes on from there.
    `CLJAX_MIRROR` is an address to try first, laid out as `root` is. `CLJAX_OFFLINE` forbids
    the public ones.
    """
    import filelock

    source, path = SOURCES[name], root / name / file
    mirrors = [] if os.environ.get("CLJAX_OFFLINE") else list(source.mirrors)
    if own := os.environ.get("CLJAX_MIRROR"):
        mirrors.insert(0, f"{own.rstrip('/')}/{name}/")
    failures, partial = [], path.with_name(f".{file}.partial")
    try:
        for mirror in mirrors if not path.is_file() else ():
            path.parent.mkdir(parents=True, exist_ok=True)
            with filelock.FileLock(path.with_name(f".{file}.lock")):
                if not path.is_file():
                    print(f"downloading {mirror}{file} to {path.parent}", file=sys.stderr)
                    if cause := _download(mirror + file, partial, source.files[file]):
                        failures.append(f"{mirror}: {cause}")
                        continue
                    with atomic.replacing(path) as whole:
                        partial.rename(whole)
                return path
        if path.is_file():
            if _checksum(path) != source.files[file]:
                raise InputError(f"{path} fails its checksum: delete it, to fetch it again")
            return path
    except OSError as error:
        raise InputError(
            f"cannot use {path} ({error.strerror}): give a --data-dir that can be written"
        ) from error
    kept = partial.stat().st_size if partial.is_file() else 0
    again = f"run again to go on from {kept / 1e6:,.1f} MB" if kept else "try again later"
    raise InputError(
        f"{path} is missing, and cannot be downloaded "
        f"({'; '.join(failures) or 'CLJAX_OFFLINE is set'}): put {source.mirrors[0]}{file} there, "
        f"or {again if failures else 'correct --data-dir'}"
    )


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _download(address: str, partial: Path, checksum: str) -> str:
    """Brings `partial` to its checksum. Gives the cause if that fails, and otherwise nothing."""
    import requests  # Slow to import, and only needed once.

    def size() -> int:
        return partial.stat().st_size if partial.is_file() else 0

    failed, most, cause = 0, size(), ""
    while failed < len(_PAUSES):
        time.sleep(_PAUSES[failed])
        resumed = size()
        try:
            _transfer(address, partial, resumed)
        except requests.HTTPError as error:
            reply: Any = error.response
            cause = f"HTTP {reply.status_code} {reply.reason}".strip()
            if reply.status_code not in _PASSING:
                return cause
        except requests.RequestException as error:
            cause = "the connection was cut" if size() else f"no answer, {type(error).__name__}"
        else:
            if _checksum(partial) == checksum:
                return ""
            partial.unlink()
            cause = "wrong checksum"
            if not resumed:  # Otherwise the fault may lie in the bytes that were kept.
                return cause
        failed, most = 0 if size() > most else failed + 1, max(most, size())
    return cause


def _transfer(address: str, partial: Path, start: int) -> None:
    import requests

    headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={start}-"} if start else {})
    with requests.get(address, headers=headers, stream=True, timeout=_TIMEOUT_SECONDS) as reply:
        if start and reply.status_code == 416:  # There is nothing after the bytes that are here.
            return
        reply.raise_for_status()
        done = start if reply.status_code == 206 else 0
        length = reply.headers.get("Content-Length", "")
        total = done + int(length) if length.isdecimal() else None
        with (
            partial.open("ab" if done else "wb") as file,
            progress.shown("Bytes fetched", total) as show,
        ):
            for piece in reply.iter_content(2**16):
                done += file.write(piece)
                show(done)
