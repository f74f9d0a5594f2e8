"""Tables that declare their own syntax or types, and tables that libraries wrote."""

import csv
import datetime
import io
import json
import os
import sys
import zipfile

import hypothesis
import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest
import scipy.io.arff
from hypothesis import strategies as st
from sklearn.datasets import dump_svmlight_file

from cljax import InputError, data
from cljax.data import limits
from tests.data.test_tables import Recorder


def labels_of(dataset):
    return [dataset.class_names[y] for y in dataset.y]


ARFF = """% A comment that holds, "quotes"
@relation 'some birds'
@attribute span integer
@attribute mass real
@attribute kind {'barn owl', tit}
@data
1.5,1e3,'barn owl'
% Another, "here"
2,0.125,tit
3,7,'barn owl'
"""


def test_arff_reads_as_scipy_reads_it(tmp_path):
    (tmp_path / "a.arff").write_text(ARFF)
    found, rows = data.load(tmp_path / "a.arff"), scipy.io.arff.loadarff(io.StringIO(ARFF))[0]
    assert found.x.tolist() == [[row["span"], row["mass"]] for row in rows]
    assert labels_of(found) == [row["kind"].decode() for row in rows]


def test_arff_may_be_sparse_and_declares_its_dates_and_classes(tmp_path):
    (tmp_path / "a.arff").write_text(
        '@relation r\n@attribute a numeric\n@attribute day date "dd/MM/yyyy"\n'
        "@attribute grade {0.5, 1.0}\n@data\n{1 01/02/2024}\n{0 4, 1 02/02/2024, 2 1.0}\n"
    )
    found = data.load(tmp_path / "a.arff", test_share=0)
    assert found.x[:, 0].tolist() == [0, 4] and np.diff(found.x[:, 1]) == 1
    assert labels_of(found) == ["0.5", "1.0"]


def test_hugging_faces_classes_are_known_by_their_names(tmp_path):
    files = [tmp_path / "0.parquet", tmp_path / "1.parquet"]
    for path, names in zip(files, (["dog", "cat"], ["fox", "owl"]), strict=True):
        stated = {"info": {"features": {"label": {"names": names, "_type": "ClassLabel"}}}}
        table = pa.table({"a": [1.0, 2, 3, 4], "label": [0, 1, 1, 0]})
        metadata = {"huggingface": json.dumps(stated)}
        pyarrow.parquet.write_table(table.replace_schema_metadata(metadata), path)
    schema, sets = data.read(files)
    assert schema.class_names == ("cat", "dog", "fox", "owl")
    assert labels_of(sets[0]) == ["dog", "cat", "cat", "dog"]


def test_the_index_of_pandas_is_no_feature_unless_it_is_asked_for(tmp_path):
    table = pd.DataFrame({"a": [1, 2, 3], "label": list("xxy")}, pd.Index([9, 2, 4], name="row"))
    table.to_parquet(tmp_path / "a.parquet")
    assert data.load(tmp_path / "a.parquet").columns == ("a",)
    assert data.load(tmp_path / "a.parquet", time_column="row").x[:, 0].tolist() == [2, 3, 1]


@pytest.mark.skipif(sys.platform != "linux", reason="other systems need names in Unicode")
def test_half_a_character_and_a_name_in_latin_1_are_read(tmp_path):
    path, encode = tmp_path / os.fsdecode(b"caf\xe9.jsonl"), Recorder()
    path.write_text('{"text": "cut \\ud83d", "label": "x\\ud83d"}\n{"text": "b", "label": "y"}\n')
    schema, _ = data.read(path, encode=encode, test_share=0)
    assert encode.texts == ["cut \\ud83d", "b"]
    assert b"caf\\xe9" in schema.describe().encode()


@pytest.mark.parametrize("name", ["a9a", "a.txt", "a.libsvm"])
def test_libsvm_has_zeros_where_it_is_silent_in_training_and_prediction(tmp_path, name):
    x, path = np.array([[0.5, 0, 2], [0, 0, 0], [1, 3, 0], [0, 1, 1]]), tmp_path / name
    dump_svmlight_file(x, [1, -1, 1, -1], str(path), zero_based=False, comment="by hand")
    schema, [found] = data.read(path)
    assert found.x.tolist() == x.tolist() and labels_of(found) == ["1", "-1", "1", "-1"]
    path.write_text("+1 2:4\n\n2:1 9:7\n")
    (batch,) = schema.batches(path)
    assert batch.x.tolist() == [[0, 4, 0], [0, 1, 0]] and batch.names[1].endswith(":3")


def workbook(path, **sheets):
    book = openpyxl.Workbook(write_only=True)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def test_a_workbook_is_read_from_the_sheet_that_has_the_table(tmp_path):
    rows = [["Birds"], [], [None, "a", "label"], [None, 1.125, "007"], [None, 2, "007"]]
    path = workbook(tmp_path / "a.xlsx", notes=[["By hand"]], birds=rows)
    schema, [found] = data.read(path)
    assert found.x.tolist() == [[1.125], [2]] and found.class_names == ("007",)
    assert "not the sheets notes" in schema.describe()
    (batch,) = schema.with_options(decimal="comma").batches(path)
    assert batch.x.tolist() == [[1.125], [2]] and batch.names[0].endswith("a.xlsx[birds]:4")


def test_a_small_file_that_unpacks_to_a_large_table_is_refused(tmp_path, monkeypatch):
    padded = workbook(tmp_path / "padded.xlsx", s=[["a", "label"], [1, "x"]])
    with zipfile.ZipFile(padded, "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/large.xml", bytes(200_000))
    workbook(tmp_path / "far.xlsx", s=[[None] * 999 + [1]] + [[1]] * 99)
    (tmp_path / "a.svm").write_text("".join(f"0 {n}:1\n" for n in range(200)))
    header = "".join(f"@attribute a{n} real\n" for n in range(200))
    (tmp_path / "a.arff").write_text(header + "@data\n" + "{}\n" * 200)
    (tmp_path / "a.jsonl").write_text("".join(f'{{"a{n}": 1}}\n' for n in range(200)))
    monkeypatch.setattr(limits, "MOST_TABLE_BYTES", 100_000)
    for path in tmp_path.iterdir():
        assert path.stat().st_size < 10_000
        with pytest.raises(InputError, match="past a table's limit"):
            data.load(path)


def by_csv(path, rows, **dialect):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, **dialect).writerows(rows)


def by_pandas(method, **options):
    def write(path, rows):
        getattr(pd.DataFrame(rows[1:], columns=rows[0]), method)(path, **options)

    return write


WRITERS = {
    "a.csv": by_csv,
    "a.tsv": lambda path, rows: by_csv(path, rows, delimiter="\t", quoting=csv.QUOTE_NONNUMERIC),
    "b.csv": by_pandas("to_csv", sep=";", decimal=",", encoding="utf-8-sig"),
    "b.tsv": by_pandas("to_csv", sep="\t", index=False, encoding="utf-16"),
    "b.jsonl": by_pandas("to_json", orient="records", lines=True, date_format="iso"),
    "b.parquet": by_pandas("to_parquet"),
    "b.xlsx": by_pandas("to_excel"),
    "c.xlsx": lambda path, rows: workbook(path, sheet=rows),
}
PIECES = st.sampled_from([*"\"',;|#\\ \né猫", '""', "27", "NA", "label", " so it is "])
RECORDS = st.tuples(
    st.lists(PIECES, max_size=6).map(lambda pieces: "".join(pieces).strip()),
    st.none() | st.integers(-(10**5), 10**5).map(lambda n: n / 8),
    st.dates(datetime.date(1990, 1, 1), datetime.date(2030, 1, 1)),
    st.sampled_from(["007", "7", "True", "NA", "a, b", '"c"', "#1", "crème"]),
)
LAST = ("the end", 0.5, datetime.date(2000, 1, 1), "owl")


@hypothesis.given(st.lists(RECORDS, min_size=1, max_size=6), st.permutations(range(4)))
@hypothesis.settings(max_examples=15, derandomize=True)
def test_any_table_that_a_library_wrote_reads_back_equal(tmp_path_factory, records, order):
    folder, encode, records = tmp_path_factory.mktemp("written"), Recorder(), [*records, LAST]
    texts, masses, days, labels = map(list, zip(*records, strict=True))
    rows = [[row[i] for i in order] for row in [("text", "mass", "day", "label"), *records]]
    for name, write in WRITERS.items():
        write(folder / name, rows)
        schema, [found] = data.read(folder / name, encode=encode, text_column="text", test_share=0)
        assert (encode.texts, labels_of(found)) == (texts, labels), name
        x = found.x if found.gaps is None else np.where(found.gaps, np.nan, found.x)
        values = {c.name: x[:, 1 + c.places[0]] for c in schema.columns if c.is_quantity}
        np.testing.assert_array_equal(values["mass"], np.array(masses, float), name)
        assert np.diff(values["day"]).tolist() == [each.days for each in np.diff(days)], name
        np.testing.assert_array_equal(schema.inputs(folder / name, encode=encode), found.x, name)
