"""Labelled image sets from tensorflow-datasets.

A child process finds or prepares the set, and decodes it into a cached npz file. TensorFlow, which
some builders need and which seizes a GPU's memory, thus never enters the training process.
"""

import hashlib
import importlib.util
import json
import os
import struct
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from cljax.checks import InputError
from cljax.data import limits
from cljax.data.readers import images
from cljax.data.readers.files import write_versioned
from cljax.data.splits import SPELLINGS

_FORMAT = "array_record" if sys.platform == "linux" else "parquet"  # ArrayRecord is Linux's alone.


def converted(name: str, side: int) -> Path:
    """The npz file of a catalogue name, or of a folder that tensorflow-datasets prepared."""
    env = os.environ | {"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu"}
    code = f"import sys; sys.path[:] = {sys.path!r}; from {__name__} import _child; _child()"
    done = subprocess.run(
        [sys.executable, "-c", code, name, str(side)], env=env, stdout=subprocess.PIPE, text=True
    )
    if done.returncode:
        raise InputError(f"reading tfds:{name} stopped with status {done.returncode}")
    reply = json.loads(done.stdout.splitlines()[-1])
    if "error" in reply:
        raise InputError(f"cannot read tfds:{name}: {reply['error']}")
    return Path(reply["path"])


def _child() -> None:
    try:
        _check_installed()
        reply = {"path": str(_convert(sys.argv[1], int(sys.argv[2])))}
    except ImportError as error:
        reply = {"error": f'{error}. To prepare it, pip install "tensorflow-cpu" or what it names'}
    except Exception as error:  # A builder may raise anything.
        reply = {"error": (str(error).strip().splitlines() or [repr(error)])[0][:300]}
    print("\n" + json.dumps(reply))


def _check_installed() -> None:
    """tensorflow-datasets would log these faults with a traceback, and then go on half imported."""
    if not importlib.util.find_spec("tensorflow_datasets"):
        raise InputError(
            "tensorflow-datasets is not installed, as it has no build for this Python on Linux: "
            "use Python 3.14 or older, or save the images in a folder for each class"
        )
    try:
        importlib.import_module("tensorflow_metadata.proto.v0.schema_pb2")
    except Exception as error:  # Protobuf's VersionError has no narrower base.
        raise InputError(
            f"tensorflow-metadata does not load ({type(error).__name__}): pip install --upgrade "
            'protobuf, or, to keep protobuf 5, pip install "tensorflow-metadata<1.18"'
        ) from error


def _builder(name: str) -> Any:
    import tensorflow_datasets as tfds

    if (Path(name).expanduser() / "dataset_info.json").is_file():
        return tfds.builder_from_directory(Path(name).expanduser())
    tfds.core.utils.gcs_utils._is_gcs_disabled = True  # It would wait on a bucket for metadata.
    builder = tfds.builder(name)
    if not builder.is_prepared():
        if os.environ.get("CLJAX_OFFLINE"):
            raise InputError("it is not prepared in TFDS_DATA_DIR, and CLJAX_OFFLINE is set")
        sys.stdout, shown = sys.stderr, sys.stdout
        try:
            builder.download_and_prepare(file_format=_FORMAT)
        finally:
            sys.stdout = shown
    return builder


def _convert(name: str, side: int) -> Path:
    import tensorflow_datasets as tfds

    builder = _builder(name)
    info, folder = builder.info, Path(builder.data_dir).resolve()
    stamp = repr((str(folder), (folder / "dataset_info.json").stat().st_mtime_ns, side))
    path = limits.cache_folder() / "tfds" / f"{hashlib.sha256(stamp.encode()).hexdigest()[:20]}.npz"
    if path.is_file():
        return path

    def feature(kind: type, usual: str) -> str:
        found = [key for key, value in info.features.items() if isinstance(value, kind)]
        found = [key for key in found if key in (info.supervised_keys or (usual,))] or found
        if len(found) != 1:
            raise InputError(
                f"it needs one {usual}, and its features are {', '.join(info.features)}"
            )
        return found[0]

    image, label = feature(tfds.features.Image, "image"), feature(tfds.features.ClassLabel, "label")
    splits = [split for split in info.splits if split in SPELLINGS] or list(info.splits)
    encoded, labels, parts = [], [], []
    for split in sorted(splits, key=lambda split: split != "train"):
        for row, example in enumerate(_examples(info, split)):
            if (number := example[label].int64_list.value[0]) >= 0:  # Some test sets have none.
                encoded.append((f"image {row} of {split}", example[image].bytes_list.value[0]))
                labels.append(info.features[label].int2str(number))
                parts.append(SPELLINGS.get(split, "train"))
    x = images.stacked(name, encoded, side)
    write_versioned(path, {"images": x, "labels": np.array(labels), "split": np.array(parts)})
    return path


def _examples(info: Any, split: str) -> Iterator[Any]:
    from tensorflow_datasets.proto import tf_example_pb2

    count, form = 0, info.file_format.value if info.file_format else "tfrecord"
    readers = {"array_record": _array_records, "parquet": _parquet_records, "tfrecord": _tf_records}
    if form not in readers:
        raise InputError(f"its files are in {form} format: prepare it again as {_FORMAT}")
    for path in info.splits[split].filepaths:
        for record in readers[form](str(path)):
            count += 1
            yield tf_example_pb2.Example.FromString(record).features.feature
    if count != info.splits[split].num_examples:
        raise InputError(f"its {split} files are incomplete: prepare it again")


def _array_records(path: str) -> Iterator[bytes]:
    from array_record.python.array_record_module import ArrayRecordReader

    reader = ArrayRecordReader(path)
    yield from (reader.read() for _ in range(reader.num_records()))
    reader.close()


def _parquet_records(path: str) -> Iterator[bytes]:
    import pyarrow.parquet

    for batch in pyarrow.parquet.ParquetFile(path).iter_batches(256, columns=["data"]):
        yield from batch["data"].to_pylist()


def _tf_records(path: str) -> Iterator[bytes]:
    """A length and its checksum, then the bytes and theirs. The library's own needs TensorFlow."""
    import google_crc32c

    def verified(block: bytes) -> bytes:
        crc = google_crc32c.value(block[:-4])
        if struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32) != block[-4:]:
            raise InputError(f"{path} is damaged or cut short: prepare it again")
        return block[:-4]

    with open(path, "rb") as file:
        while header := file.read(12):
            yield verified(file.read(int.from_bytes(verified(header), "little") + 4))
