"""Tables that declare their own syntax or types. One call of a library reads each kind."""

import io
import itertools
import json
import re
import warnings
import zipfile
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from cljax.checks import InputError, blaming, listed
from cljax.data import limits
from cljax.data.readers import layout
from cljax.data.readers.contents import LABEL_NAMES
from cljax.data.readers.frames import Frame, folded, of_columns, of_records

_LIBSVM = re.compile(rb"(#.*\n|\s)*+[-+.,\deE]*([ \t]*(qid|\d+):[-+.\deE]++)++\s*?(#|\n|$)")
_ATTRIBUTE = re.compile(r"""(?i)\s*@attribute\s+('.*?'|".*?"|[^\s{]+)\s*(.*)""")


def of_parquet(name: str, content: Path | bytes, known: Collection[str]) -> Frame:
    """With Hugging Face's names of classes, and without an index of pandas that is not `known`."""
    import pyarrow.parquet

    with (
        blaming(name, "save it again as Parquet"),
        io.BytesIO(content) if isinstance(content, bytes) else content.open("rb") as file,
    ):
        parquet = pyarrow.parquet.ParquetFile(file)
        limits.check_shape(name, (parquet.metadata.num_rows, parquet.metadata.num_columns))
        table = parquet.read()
        stated = json.loads((table.schema.metadata or {}).get(b"huggingface", "{}"))
        indices = (table.schema.pandas_metadata or {}).get("index_columns", ())
    columns = dict(zip(table.column_names, table.columns, strict=True))
    for key, feature in stated.get("info", {}).get("features", {}).items():
        inner = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
        if key in columns and inner.get("_type") == "ClassLabel" and inner.get("names"):
            columns[key] = _named(columns[key].to_pylist(), dict(enumerate(inner["names"])))
    left_out = [key for key in columns if key in indices and folded(key) not in known]
    frame = of_columns(name, [pair for pair in columns.items() if pair[0] not in left_out])
    if named := [key for key in left_out if not key.startswith("__index_level_")]:
        frame.notes.append(f"passed over the index of {name}: {listed(named)}")
    return frame


def _named(codes: list[Any], names: dict[int, str]) -> pa.Array:
    """Classes, or lists of them, by name. A code with no name, such as -1, is a gap."""
    if any(isinstance(code, list) for code in codes):
        return pa.array([[names.get(code) for code in row or ()] for row in codes])
    return pa.array(map(names.get, codes), pa.string()).dictionary_encode()


def of_json(name: str, content: bytes) -> Frame:
    """A record on each line, or one list of records."""
    is_list = content.lstrip().startswith(b"[")
    texts = {1: content} if is_list else dict(enumerate(content.splitlines(), 1))
    records, faults = {}, {}
    for line, text in texts.items():
        try:
            if text.strip():
                records[line] = json.loads(text)
        except (ValueError, RecursionError) as error:
            records[line] = {}
            faults[line + getattr(error, "lineno", 1) - 1] = (
                f"is not JSON ({getattr(error, 'msg', error)}): give one record a line, or one "
                "list of records"
            )
    for line in faults if len(faults) == len(records) else ():
        raise InputError(f"line {line} of {name} {faults[line]}")
    if is_list:
        return replace(of_records(name, records[1]), of_records=False)
    frame = of_records(name, list(records.values()))
    return replace(frame, lines=np.array([*records]), unit="line", faults=faults, of_records=False)


def of_arff(name: str, content: bytes) -> Frame:
    """Weka's format, whose last attribute is the label unless another is named so."""
    import arff

    texts, orders = content.decode().split("\n"), {}
    lines = [n for n, text in enumerate(texts, 1) if text.strip()[:1] not in ("", "%")]
    declared = [(n - 1, found) for n in lines if (found := _ATTRIBUTE.match(texts[n - 1]))]
    limits.check_table(name, 8 * len(lines) * len(declared))
    for index, found in declared:  # The library knows no dates, and would cut off fractions.
        key, kind = found[1], re.sub(r"(?i)^(integer|real|numeric)\b.*", "real", found[2].strip())
        if kind.lower().startswith("date"):
            orders[key.strip("'\"")] = "day" if 0 < kind.find("d", 4) < kind.find("M") else "month"
            kind = "string"
        texts[index] = f"@attribute {key} {kind}"
    texts = ["" if re.match(r"(?i)\s*@relation\b", text) else text for text in texts]
    try:
        stated = arff.load(["@relation any", *texts])
    except (arff.ArffException, ValueError) as error:
        line = getattr(error, "line", 2) - 1
        raise InputError(
            f"line {line} of {name} is not valid ARFF ({type(error).__name__}): make it agree with "
            "the attributes above @data"
        ) from error
    columns = {}
    for index, (key, kind) in enumerate(stated["attributes"]):
        cells = pa.array([row[index] for row in stated["data"]], None if kind == "REAL" else "str")
        columns[key] = cells.dictionary_encode() if isinstance(kind, list) else cells
    frame = of_columns(name, columns.items())
    label = "" if any(key.lower() in LABEL_NAMES[:4] for key in columns) else [*columns][-1]
    own = np.array(lines[-len(frame) :])
    return replace(frame, lines=own, unit="line", label=label, date_orders=orders)


def is_libsvm(content: bytes) -> bool:
    """Such files seldom have a suffix of their own."""
    return bool(_LIBSVM.match(content))


def of_libsvm(name: str, content: bytes) -> Frame:
    """Rows such as `1 3:0.5 8:2`, with a column for each index, named by it."""
    from sklearn.datasets import load_svmlight_file

    file = io.BytesIO(content)
    try:
        x, y = load_svmlight_file(file, zero_based=True, multilabel=True)
    except (ValueError, OverflowError) as error:
        line = content.count(b"\n", 0, file.tell() - 1) + 1
        raise InputError(f"line {line} of {name} is not LIBSVM ({error}): correct it") from error
    indices, places = np.unique(x.indices, return_inverse=True)
    limits.check_table(name, 8 * len(y) * len(indices))
    values = np.zeros((len(indices), len(y)))
    values[places, np.repeat(np.arange(len(y)), np.diff(x.indptr))] = x.data
    frame = of_columns(name, zip(indices, values, strict=True))
    labels = y if max(map(len, y)) > 1 else [row[0] if row else None for row in y]
    frame.columns["label"] = pa.chunked_array([pa.array(labels)])
    lines = [n for n, text in enumerate(io.BytesIO(content), 1) if text.strip()[:1] not in b"#"]
    return replace(frame, lines=np.array(lines), unit="line", is_sparse=True)


def of_workbook(
    name: str, content: bytes, header: str, names: Collection[str], labelled: bool
) -> Frame:
    """The first visible sheet that names a known column, or else the first, with exact values."""
    import openpyxl

    def rank(sheet: Any) -> tuple[bool, bool]:
        top = itertools.chain(*sheet.iter_rows(max_row=10, max_col=1000, values_only=True))
        is_named = any(folded(value) in names for value in top if isinstance(value, str))
        return sheet.sheet_state != "visible", not is_named

    rows: list[tuple[Any, ...]] = []
    try:
        members = zipfile.ZipFile(io.BytesIO(content)).infolist()
        limits.check_table(name, sum(member.file_size for member in members))
        with warnings.catch_warnings(action="ignore"):  # They are about styles and extensions.
            book = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True)
            sheet, *others = sorted(book.worksheets, key=rank)
            name += f"[{sheet.title}]" if others else ""
            sheet.reset_dimensions()  # Some programs state too few rows.
            size, width = 0, 1
            for row in sheet.values:  # A far cell or a shared text may be a few bytes in the file.
                rows.append(row)
                size += 64 + sum(len(value) for value in row if isinstance(value, str))
                width = max(width, len(row))
                limits.check_table(name, size + 8 * width * len(rows))
    except (InputError, MemoryError):
        raise
    except Exception as error:  # A damaged workbook fails in many ways.
        raise InputError(f"cannot read {name} ({error}): save it again as .xlsx") from error
    columns = [
        pa.chunked_array([["" if value is None else str(value).strip() for value in values]])
        for values in itertools.zip_longest(*rows, [None])
    ]
    sizes = np.array([width * any(value is not None for value in row) for row in (*rows, ())])
    lines = np.arange(len(sizes)) + 1
    grid = layout.Grid(name=name, columns=columns, lines=lines, sizes=sizes, separator="sheet")
    if others:
        grid.notes.append(f"{name} is read, and not the sheets {listed([s.title for s in others])}")
    frame = layout.frame_of(grid, header, names, labelled)
    if any(isinstance(value, float) for row in rows for value in row):
        frame.decimal = "point"
    return frame
