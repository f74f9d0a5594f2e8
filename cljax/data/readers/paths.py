"""Chooses the reader for a file or a folder."""

import io
import os
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from cljax.checks import InputError, blaming, listed
from cljax.data import limits
from cljax.data.readers import directories, files, images, objects
from cljax.data.readers.contents import LABEL_NAMES, Contents, Options
from cljax.data.splits import SPELLINGS, split_named

if TYPE_CHECKING:
    from cljax.data.readers.frames import Frame

_JSON = (".jsonl", ".ndjson", ".json")
_PARQUET = (".parquet", ".pq")
_DELIMITED = (".csv", ".tsv", ".tab")
_WORKBOOKS = (".xlsx", ".xlsm")
_LIBSVM = (".libsvm", ".svm")
TABLES = (*_DELIMITED, *_PARQUET, *_JSON, *_WORKBOOKS, *_LIBSVM, ".txt", ".data", ".arff")
NOT_TABLES = (*images.SUFFIXES, *images.UNREADABLE, ".npy", ".npz", ".xls", ".ods", ".pkl", ".pt")
"""A file with any other suffix may be a text table, as `adult.test` is."""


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
    if suffix not in NOT_TABLES:
        return [replace(found, frames=[table_of(path, path, options, known)])]
    raise InputError(
        f"cannot read {path}: give an .npz or .csv file, a table in .xlsx, Parquet, JSON Lines, "
        "ARFF or LIBSVM, or a folder or zip file of images"
    )


def table_of(
    path: Path, content: Any, options: Options, known: Collection[str], labelled: bool = True
) -> "Frame":
    """A table from its path, or from a function that gives its bytes.

    Args:
        labelled: Whether it is to be learnt. If not, a malformed row stays, among its `faults`.
    """
    from cljax.data.readers import cells, declared, layout, text_tables  # Arrow is slow to import.
    from cljax.data.readers.frames import folded

    name, suffix = str(path), suffix_of(path)
    names = {folded(word) for word in (*known, *LABEL_NAMES[:-1]) if not cells.is_number(word)}
    needs_label = labelled and not (options.several_labels or options.label_separator)
    notes: list[str] = []
    if suffix in _PARQUET:
        frame = declared.of_parquet(name, content() if callable(content) else content, names)
    elif suffix in _WORKBOOKS:
        packed = _bytes_of(path, content)
        frame = declared.of_workbook(name, packed, options.header, names, needs_label)
    else:
        text, notes = text_tables.in_utf8(name, _bytes_of(path, content), options.encoding)
        if suffix in _JSON:
            frame = declared.of_json(name, text)
        elif suffix == ".arff":
            frame = declared.of_arff(name, text)
        elif suffix in _LIBSVM or (suffix not in _DELIMITED and declared.is_libsvm(text)):
            frame = declared.of_libsvm(name, text)
        else:
            grid = text_tables.grid_of(name, text, options.quotes, names)
            frame = layout.frame_of(grid, options.header, names, needs_label)
    if labelled:
        frame.refuse_faults()
    label = "" if options.label_column else frame.label
    return replace(frame, folder=path.parent, label=label, notes=notes + frame.notes)


def lines_of(path: Path, content: Any, column: str, options: Options) -> "Frame":
    """A file with a text on each line, as a table of one column."""
    from cljax.data.readers import frames, text_tables

    text, notes = text_tables.in_utf8(str(path), _bytes_of(path, content), options.encoding)
    lines = {n: line for n, line in enumerate(text.decode().split("\n"), 1) if line.strip()}
    frame = frames.of_columns(str(path), [(column, list(lines.values()))])
    return replace(frame, lines=np.array(list(lines)), unit="line", notes=notes)


def _bytes_of(path: Path, content: Any) -> bytes:
    with blaming(path, "check that it is whole, and may be read"):
        raw: Any = io.BytesIO(content()) if callable(content) else io.FileIO(content)
        with io.BufferedReader(raw) as file:
            found = files.unpacked(file).read(limits.MOST_TABLE_BYTES + 1)
    limits.check_table(path, len(found))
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
