"""Chooses the reader for a file or a folder."""

import io
import os
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from cljax.checks import InputError, blaming, listed
from cljax.data.readers import directories, files, objects
from cljax.data.readers.contents import Contents, Options
from cljax.data.splits import SPELLINGS, split_named

if TYPE_CHECKING:
    from cljax.data.readers.frames import Frame

MOST_TABLE_BYTES = 2**29
_JSON = (".jsonl", ".ndjson", ".json")
TABLES = (".csv", ".tsv", ".tab", ".txt", ".data", ".arff", ".parquet", ".pq", *_JSON)


def suffix_of(name: str | Path) -> str:
    """In lower case, and less any ".gz"."""
    return Path(str(name).lower().removesuffix(".gz")).suffix


def opened(source: Any, options: Options, known: Collection[str]) -> list[Contents]:
    """The domains of a labelled source: a path, or data that are in Python."""
    if not isinstance(source, str | os.PathLike):
        return [objects.of_object(source, "data", options)]
    if not os.fspath(source) or not os.path.exists(Path(source).expanduser()):
        raise InputError(f"{source} does not exist")
    return contents_of(Path(source).expanduser(), options, known)


def contents_of(path: Path, options: Options, known: Collection[str]) -> list[Contents]:
    """What a file or a folder holds, as one or more domains.

    Args:
        known: Names that the user or an earlier table gave to columns.
    """
    name, suffix = Path(os.path.abspath(path)).name, suffix_of(path)
    if not path.is_dir():
        name = Path(name.removesuffix(".gz")).stem
    name = name.encode(errors="surrogateescape").decode(errors="backslashreplace")
    found = Contents(name=name, where=str(path))
    if path.is_dir() and files.idx_files(path):
        return [replace(found, **files.read_idx_folder(path))]
    if path.is_dir() or suffix == ".zip":
        tree = directories.tree_of(path)
        if not (tables := _tables_in(tree, path.is_dir())):
            return directories.domains_in(tree, name, options)
        frames: list[Frame] = []
        for file, split in tables.items():
            known = [*known, *(frames[0].columns if frames and frames[0].headed else ())]
            frames.append(table_of(tree.where / file, tree.files[file], options, known))
            frames[-1].split = split
        if others := [file for file in tree.files if file not in tables]:
            found.notes.append(f"passed over files in {path}: {listed(others, 4)}")
        return [replace(found, frames=frames)]
    if suffix == ".npz":
        return [replace(found, **files.read_examples(path))]
    if suffix in TABLES:
        return [replace(found, frames=[table_of(path, path, options, known)])]
    raise InputError(
        f"cannot read {path}: give an .npz or .csv file, a table in Parquet, JSON Lines or ARFF, "
        "or a folder or zip file of images"
    )


def table_of(path: Path, content: Any, options: Options, known: Collection[str]) -> "Frame":
    """A table from its path, or from a function that gives its bytes."""
    from cljax.data.readers import delimited, frames  # Arrow is slow to import.

    name, suffix = str(path), suffix_of(path)
    if suffix in (".parquet", ".pq"):
        frame = frames.of_parquet(name, content() if callable(content) else content)
        return replace(frame, folder=path.parent)
    text, notes = delimited.in_utf8(name, _bytes_of(path, content), options.encoding)
    if suffix in _JSON:
        frame = frames.of_json(name, text)
    elif suffix == ".arff":
        frame = delimited.of_arff(name, text)
    else:
        frame = delimited.of_csv(name, text, options.header, known)
    return replace(frame, folder=path.parent, notes=notes + frame.notes)


def lines_of(path: Path, content: Any, column: str, options: Options) -> "Frame":
    """A file with a text on each line, as a table of one column."""
    from cljax.data.readers import delimited, frames

    text = delimited.in_utf8(str(path), _bytes_of(path, content), options.encoding)[0].decode()
    lines = {number: line for number, line in enumerate(text.split("\n"), 1) if line.strip()}
    frame = frames.of_columns(str(path), [(column, list(lines.values()))])
    return replace(frame, lines=np.array(list(lines)), unit="line")


def _bytes_of(path: Path, content: Any) -> bytes:
    with blaming(path, "check that it is whole, and may be read"):
        raw: Any = io.BytesIO(content()) if callable(content) else io.FileIO(content)
        with io.BufferedReader(raw) as file:
            found = files.unpacked(file).read(MOST_TABLE_BYTES + 1)
    if len(found) > MOST_TABLE_BYTES:
        raise InputError(
            f"{path} is past a text table's limit of {MOST_TABLE_BYTES:,} bytes: save it as "
            "Parquet or .npz"
        )
    return found


def _tables_in(tree: directories.Tree, is_folder: bool) -> dict[str, str | None]:
    """The tables that a folder's examples are in, with their splits, unless it is of classes."""
    if len({place[-1].lower() for place, _, _ in tree.images() if place} - set(SPELLINGS)) > 1:
        return {}
    names = [name for name in sorted(tree.files) if suffix_of(name) in TABLES]
    exact = [name for name in names if name.lower().partition(".")[0] in SPELLINGS]
    splits = {name: split for name in exact or names if (split := split_named(name))}
    if "train" not in splits.values():
        return {names[0]: None} if len(names) == 1 and not (is_folder or tree.folders) else {}
    for split in set(splits.values()):
        same = [name for name in splits if splits[name] == split]
        if len(same) > 1 and not all("-of-" in name for name in same):  # Those are shards.
            raise InputError(f"{tree.where} has {listed(same)} for one split: keep one")
    return dict(sorted(splits.items(), key=lambda pair: pair[1] != "train"))
