"""Tables: their dialects, the kinds of their columns, and one reading for several of them."""

import csv
import datetime
import gzip
import io
import json
import subprocess
import sys

import hypothesis
import numpy as np
import pandas as pd
import pytest
from hypothesis import strategies as st

from cljax import InputError, data

CLEAN = "width,mass,label\n1.5,1200.25,café\n-2,3,owl\n0.125,4e1,café\n7,0,owl\n"
X = [[1.5, 1200.25], [-2, 3], [0.125, 40], [7, 0]]
BODY = CLEAN.partition("\n")[2]


def load(folder, text, **options):
    (folder / "t.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return data.load(folder / "t.csv", **options)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        *(CLEAN.encode(encoding) for encoding in ("utf-8-sig", "utf-16", "cp1252")),
        *(CLEAN.replace(",", separator) for separator in ("\t", ";", "|", "  ", ", ")),
        *(CLEAN.replace("\n", end) for end in ("\r\n", "\r", "\n\n", ",\n", "\n,,\n")),
        CLEAN.replace(",", ";").replace(".", ",").replace("1200", "1.200"),
        CLEAN.replace("1200.25", '"1,200.25"').replace("-", "−"),
        CLEAN.replace("label", "Species"),
        "Birds of 2024, by site\nExported,2024,\n\n" + CLEAN,
        "sep=;\n" + CLEAN.replace(",", ";"),
        CLEAN.replace("\n7", "\n# a comment\nwidth,mass,label\n7"),
        "".join(f"{n},{line}\n" for n, line in zip(["", *"0123"], CLEAN.split(), strict=True)),
        BODY,
        "400,500,label\n" + BODY,
        CLEAN.replace(",owl", ', "owl"'),
        CLEAN.replace("owl\n", "owl,,\n", 1),
        gzip.compress(CLEAN.encode(), mtime=0),
        "0,1,2\n" + BODY,
        CLEAN.replace("label\n", "label\ncm,(g),\n"),
        CLEAN.replace("label\n", "label\n-,-,-\n"),
        "# one, two\n#three\n" + CLEAN.replace(",", " "),
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, text):
    found = load(tmp_path, text)
    assert found.x.tolist() == X and found.y.tolist() == [0, 1, 0, 1]
    assert found.class_names == ("café", "owl")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("-2", "inf"), "line 3 .* 'inf' in column 'width'"),
        (CLEAN.replace("-2", "1e39"), "line 3 .* not a finite"),
        (CLEAN.replace("1.5", "1.5 cm"), "line 2 .* '1.5 cm' in column 'width'"),
        (CLEAN.replace("0.125", '"0,125"'), "line 4 .* decimal point"),
        ('a,note,label\n1,"two\nlines",x\n\n2,"",\n', "line 5 .* no label"),
        ('text,label\n"so it is,x\nwe see it,y\n"no" to it,x\n', "line 2 .* --quotes no"),
        (CLEAN + "6.625,1243.25,sum\n", "line 6 .* a total"),
        ("X,Y,Z,activity\n1,2,3,0\n4,5,6,1\n", "--label-column one of X, Y, Z, activity"),
        ("plan,usage,churned\na,1.5,0\nb,2.5,1\na,9,1\n", "--label-column one of plan, churned"),
        ("day,label\n01/02/2024,x\n03/04/2024,x\n", "line 2 .* '01/02/2024' .* --date-order"),
        ("day,label\n2024-02-30,x\n2024-02-01,x\n", "line 2 .* not a date"),
        ("day,label\n13/02/2024,x\n02/13/2024,x\n", "line 3 .* with the day first"),
        ("a,split,label\n1,train,x\n2,tets,x\n", "line 3 .* not train, val or test"),
        ("a,split,label\n1,train,x\n2,train,y\n2,test,unknown\n", "every test example"),
        ("text,label\nwhere is my card,x\nit has not come,x\n", "--encoder sentence-transformers/"),
        (CLEAN.replace("-2,", ""), "line 3 .* 2 cells"),
        (CLEAN.replace("-2,", "-2,5,"), "line 3 .* 4 cells"),
        (CLEAN.replace("3,owl", "3,"), "line 3 .* no label"),
        (CLEAN.replace("3,owl", "3,Owl"), "spell them alike"),
        (CLEAN + "6.6,1243,Total\n", "line 6 .* a total"),
        (CLEAN.replace("mass", "width"), "two columns named 'width'"),
        ("a;label\n1,234;x\n2,500;x\n", "reads two ways"),
        ("a,b\n1,0\n2,1\n", "--label-column one of a, b"),
        ("a,target\n1,0.5\n2,1\n", "line 2 .* --regression"),
        ("a,label\n", "no rows"),
        ("", "no rows"),
        ("a,label\n1,0\n2,NA\n", "line 3 .* no label"),
        ("a,b,c,sold\np,u,1.5,0\nq,v,2.5,1\np,v,9,1\n", "--label-column one of a, b, sold$"),
        (
            "a;day;b\n1,234;01/02/2024;0\n2,500;03/04/2024;1\n",
            "--label-column .* --decimal .* --date-order",
        ),
        (b"PK\x03\x04\x00\x00\x01", "not a text table"),
    ],
)
def test_a_bad_or_ambiguous_table_is_named(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        load(tmp_path, text)


def read(folder, *texts, **options):
    for index, text in enumerate(texts):
        (folder / f"{index}.csv").write_text(text, "utf-8")
    return data.read([folder / f"{index}.csv" for index in range(len(texts))], **options)


def test_options_settle_the_doubts(tmp_path):
    text = "a;note;b;split;group\n1,234;hi;0,5;train;p\n2,500;ho;7;test;q\n"
    options = {"label_column": "B", "ignore_columns": ["note"], "decimal": "comma"}
    found = load(tmp_path, text, regression=True, **options)
    np.testing.assert_allclose(np.hstack([found.x, found.targets]), [[1.234, 0.5], [2.5, 7]])
    assert found.split.tolist() == [0, 2] and found.class_names == ("p", "q")


def test_columns_are_matched_by_name_across_stages(tmp_path):
    first = load(tmp_path, CLEAN)
    swapped = load(tmp_path, "mass,width,label\n1,2,owl\n3,4,owl\n")
    assert data.read([first, swapped])[1][1].x.tolist() == [[2, 1], [4, 3]]
    schema, sets = data.read([first, load(tmp_path, CLEAN.replace("mass", "height"))])
    assert schema.feature_names == ("width", "mass", "height")
    np.testing.assert_array_equal(sets[0].x[:, :2], sets[1].x[:, ::2])
    assert "lacks columns, which are gaps: height" in schema.describe()
    with pytest.raises(InputError, match="no column 'width'"):
        data.read([first, load(tmp_path, CLEAN.replace("width,mass", "a,b"))])


def test_a_first_row_whose_class_comes_once_is_data_and_wavelengths_are_a_header(tmp_path):
    body = "3,4,a\n5,6,b\n7,8,a\n9,10,b\n"
    assert load(tmp_path, "1,2,rare\n" + body).x[:, 0].tolist() == [1, 3, 5, 7, 9]
    assert load(tmp_path, "400,500,kind\n" + body).columns == ("400", "500")
    assert load(tmp_path, "1,2,kind\n" + body, header="yes").class_names == ("a", "b")


def test_a_class_may_be_called_sum(tmp_path):
    assert load(tmp_path, "a,label\n1,max\n2,max\n9,sum\n").class_names == ("max", "sum")


@pytest.mark.parametrize(
    ("labels", "encoding"),
    [(("кошка", "собака"), "cp1251"), (("año", "niño"), "cp1252"), (("à", "é"), "cp1252")],
)
def test_an_old_encoding_is_guessed_and_shown_or_given(tmp_path, labels, encoding):
    text = "a,label\n" + "".join(f"{n},{labels[n % 2]}\n" for n in range(4))
    assert load(tmp_path, text.encode(encoding)).class_names == labels
    assert f"read as {encoding}" in data.survey(tmp_path / "t.csv").describe()
    assert load(tmp_path, text.encode("utf-7"), encoding="utf-7").class_names == labels
    with pytest.raises(InputError, match="not text in utf-8"):
        load(tmp_path, text.encode(encoding), encoding="utf-8")


def test_a_table_shows_its_own_decimal_mark_or_follows_those_beside_it(tmp_path):
    vague, clear = "a;label\n1.125;x\n2;x\n", "a;label\n1.125;x\n3,5;x\n"
    commas, sets = read(tmp_path, vague, clear)
    assert [each.x[:, 0].tolist() for each in sets] == [[1125, 2], [1125, 3.5]]
    points = read(tmp_path, vague)[0]
    assert "has decimal points" in points.describe()

    def later(schema, *values):
        (tmp_path / "later.csv").write_text("".join(f"{value};\n" for value in ("a", *values)))
        return schema.inputs(tmp_path / "later.csv")[:, 0].tolist()

    assert later(commas, "1.125", "2.5") == later(points, "1,125", "2,5") == [1.125, 2.5]
    assert later(commas, "1,125") == later(points, "1.125") == [1.125]
    for schema, value in ((commas, "1.125"), (points, "1,125")):
        with pytest.raises(InputError, match=f"line 3 .* '{value}' .* --decimal point or comma"):
            later(schema, "2", value)
    with pytest.raises(InputError, match="reads two ways"):
        read(tmp_path, vague, vague.replace(".", ","))
    plain = read(tmp_path, "a,label\n0.5,x\n2,x\n")[0]
    assert read(tmp_path, 'a,label\n"1,125",x\n2,x\n', schema=plain)[1][0].x[0] == 1125
    assert later(commas.with_options(decimal="point"), "1.125") == [1.125]


def test_a_file_has_one_order_of_dates_in_every_batch(tmp_path):
    schema = read(tmp_path, "day,label\n2024-01-01,x\n2024-03-01,x\n")[0]
    (tmp_path / "t.csv").write_text("day\n01/02/2024\n13/02/2024\n")
    first, second = (batch.x[0, 0] for batch in schema.batches(tmp_path / "t.csv", batch_size=1))
    assert second - first == 12
    schema = read(tmp_path, "day,label\n01/13/2024,x\n01/02/2024,x\n")[0]
    with pytest.raises(InputError, match=r"line 3 .* day first, unlike before: see --date-order"):
        schema.inputs(tmp_path / "t.csv")
    x = schema.with_options(date_order="day").inputs(tmp_path / "t.csv")
    assert x[1, 0] - x[0, 0] == 12


@pytest.mark.parametrize("zone", ["GMT+0200", "UTC+02:00", "+02:00", "GMT+0200 (CEST)"])
def test_a_zone_east_of_greenwich_is_earlier(tmp_path, zone):
    times = ["10:30 UTC", f"12:00 {zone}", "04:30 GMT-0500"]
    text = "at,a,label\n" + "".join(f"1 Mar 2024 {at},{n},x\n" for n, at in enumerate(times))
    assert load(tmp_path, text, time_column="at").x[:, 0].tolist() == [2, 1, 0]


@pytest.mark.parametrize(
    "labels", [("007", "0100", "100"), ("False", "True"), ("EU", "NA"), ("+1", "-1")]
)
def test_labels_stay_as_they_were_typed(tmp_path, labels):
    text = "a,label\n" + "".join(f"{n},{label}\n" for n, label in enumerate(2 * labels))
    schema, [found] = read(tmp_path, text)
    assert [schema.class_labels[y] for y in found.y] == [*labels, *labels]


def test_a_label_that_a_program_has_respelt_keeps_its_class(tmp_path):
    def table(*labels):
        return "a,label\n" + "".join(f"1,{label}\n" for label in 2 * labels)

    assert read(tmp_path, table(0, 1), table("1.0", "2.000e+00"))[0].class_labels == [0, 1, 2]
    schema, _ = read(tmp_path, table("True", "False"), table("TRUE"), table(0))
    assert schema.class_names == ("False", "True") and "'TRUE' of" in schema.describe()
    assert read(tmp_path, table("07"), schema=read(tmp_path, table(7))[0])[0].class_labels == [7]
    assert load(tmp_path, table("1.0", "1.10"), category_columns="label").class_names[0] == "1.0"


def test_a_category_is_known_however_it_is_respelt(tmp_path):
    text = "a,label\n1,x\n2,x\nBern,x\n"
    schema = read(tmp_path, text, category_columns="a")[0]
    assert schema.inputs({"a": ["1.0", "2.0", "ＢＥＲＮ."]}).tolist() == np.eye(3).tolist()


@pytest.mark.parametrize("separator", [",", "\t", " "])
def test_rs_header_is_one_name_short(tmp_path, separator):
    rows = (f'"{n + 1}",{line}' for n, line in enumerate(BODY.split()))
    found = load(tmp_path, "\n".join(['"width","mass","kind"', *rows]).replace(",", separator))
    assert found.x.tolist() == X and found.columns == ("width", "mass")


class Recorder:
    modality = "text"

    def __call__(self, texts):
        self.texts = list(texts)
        return np.zeros((len(texts), 1), np.float32)


@pytest.mark.parametrize(
    "odd", [{3: '"never shut', 20: 'a screen of 27"'}, {1: '"Soon" he said', 9: '"Why"'}]
)
def test_quotes_between_tabs_are_text_if_they_wrap_no_cell(tmp_path, odd):
    texts, encode = [odd.get(n, f"text number {n}") for n in range(30)], Recorder()
    table = "text\tlabel\n" + "".join(f"{text}\t{'ab'[n % 2]}\n" for n, text in enumerate(texts))
    schema, _ = read(tmp_path, table, encode=encode)
    assert encode.texts == texts and f"line {min(odd) + 2} " in schema.describe()
    read(tmp_path, table.replace("\t", ","), encode=encode, quotes="no")
    assert encode.texts == texts


def test_a_note_names_each_line_that_is_not_an_example(tmp_path):
    text = 'Title\n\ntext,b,label\n,kg,\n# why\n"x,1,a\ny",2,b\n,,\ntext,b,label\nz,3,b\nw,4,b\n'
    (tmp_path / "t.csv").write_text(text)
    notes = data.survey(tmp_path / "t.csv", test_share=0).notes
    assert [note.replace(str(tmp_path / "t.csv"), "F") for note in notes] == [
        "line 6 of F has a quote that joins it to the next rows (--quotes overrules)",
        "passed over a title or a comment in F: line 1, 5",
        "passed over the header again in F: line 9",
        "passed over a row of units in F: line 4",
        "passed over empty rows in F: line 8",
    ]


@pytest.mark.parametrize("other", ["Ice cream", "ice_cream", "ice cream.", "ｉｃｅ cream"])
def test_classes_that_look_alike_in_two_stages_are_both_named(tmp_path, other):
    first, second = (f"a,label\n1,{name}\n2,{name}\n" for name in ("ice cream", other))
    with pytest.raises(InputError, match=f"0.csv has the class 'ice cream', .*1.csv has '{other}'"):
        read(tmp_path, first, second)
    with pytest.raises(InputError, match=f"earlier data has the class 'ice cream'.*'{other}'"):
        read(tmp_path, second, schema=read(tmp_path, first)[0])


def test_unix_times_a_second_apart_stay_apart(tmp_path):
    text = "time,label\n" + "".join(f"{1_700_000_000 + n},{n % 2}\n" for n in range(12))
    schema, [found] = read(tmp_path, text)
    assert found.x[:, 0].tolist() == list(range(12))
    assert schema.inputs({"time": 1_700_000_020}).tolist() == [[20]]


MIXED = """id,price,colour,sold,day,split,label
1,$10,red,TRUE,1970-01-08,train,a
2,,Blue,false,1970-01-01,train,b
3,$30,Red,true,,train,a
4,$1000,,false,1970-01-15,test,b
"""


def test_numbers_categories_booleans_dates_and_gaps(tmp_path):
    schema, [found] = read(tmp_path, MIXED)
    features = dict(zip(found.columns, found.x.T.tolist(), strict=True))
    assert features["price"] == [10, 20, 30, 1000]  # The test row has no say in the fill.
    assert features["price is missing"] == [0, 1, 0, 0] and features["sold"] == [1, 0, 1, 0]
    assert (features["colour=Blue"], features["colour=Red"]) == ([0, 1, 0, 0], [1, 0, 1, 0])
    assert features["day"] == [7, 0, 3.5, 14]
    assert features["day (cos of week)"] == [1, 1, 0, 1]
    scaled = [name for name, mark in zip(found.columns, schema.quantities, strict=True) if mark]
    assert scaled == ["price", "sold", "day"]
    assert schema.describe().splitlines() == [
        "data:   0 (3 train, 1 test)",
        "label:  column 'label', 2 classes: a (2), b (2)",
        "inputs: numbers price (with gaps), sold; categories colour (2 values); "
        "dates day (with gaps)",
        "note:   passed over columns: id",
    ]


def test_a_later_table_is_read_by_the_stored_schema(tmp_path):
    first, [earlier] = read(tmp_path, MIXED)
    stored = data.Schema.from_json(json.loads(json.dumps(first.to_json())))
    assert stored == first
    text = (
        "LABEL,day,Sold,colour,price,shop\nb,8 Jan 1970,,green,7,p\nA0,,true,RED,,q\nb,,0,,$1,q\n"
    )
    schema, [later] = read(tmp_path, text, schema=stored)
    assert schema.class_names == ("a", "b", "A0") and later.y.tolist() == [1, 2, 1]
    new = ("colour=green", "sold is missing", "shop=p", "shop=q")
    assert later.columns == (*earlier.columns, *new)
    np.testing.assert_allclose(
        later.x[:2, :5], [[7, 0, 0, 0, 2 / 3], [20, 1, 0, 1, 1]], atol=1 / 32
    )
    assert later.x[:, -4:].tolist() == [[1, 1, 1, 0], [0, 0, 0, 1], [0, 0, 0, 1]]
    assert "new columns, which earlier rows count as gaps: shop" in schema.describe()
    with pytest.raises(InputError, match="upgrade cljax"):
        data.Schema.from_json(first.to_json() | {"format": 3})


@pytest.mark.parametrize(
    "spelling",
    [
        *("%Y-%m-%d %H:%M", "%Y-%m-%dT%H:%M:%SZ", "%Y/%m/%d %H:%M", "%d.%m.%Y %H:%M"),
        *("%d/%m/%Y %H:%M", "%m/%d/%y %I:%M %p", "%d %b %Y %H:%M", "%B %d, %Y %H:%M:%S"),
        *("%d-%b-%y %H:%M", "%a, %d %b %Y %H:%M:%S +0000"),
    ],
)
def test_dates_read_the_same_however_they_are_spelt(tmp_path, spelling):
    start, hours = datetime.datetime(2024, 3, 2, 9, 30), [0, 6, 30, 24 * 25]
    dates = [(start + datetime.timedelta(hours=h)).strftime(spelling) for h in hours]
    schema, [found] = read(tmp_path, "day;label\n" + "".join(f"{date};x\n" for date in dates))
    origin = datetime.datetime(2024, 2, 23)  # The last multiple of 32 days since 1970.
    assert schema.columns[0].origin == origin.replace(tzinfo=datetime.UTC).timestamp()
    first = (start - origin) / datetime.timedelta(hours=1)
    assert (24 * found.x[:, 0] - first).tolist() == pytest.approx(hours, abs=1e-4)


def test_a_stream_is_sorted_by_time_and_filled_from_its_past(tmp_path):
    text = "day,a,label\n03/01/2024,,x\n01/01/2024,2,y\n14/01/2024,90,x\n02/01/2024,4,y\n"
    _, [found] = read(tmp_path, text, time_column="day")
    assert found.x[:, 0].tolist() == [2, 4, 3, 90] and found.y.tolist() == [1, 1, 0, 0]
    assert not found.split.any()
    with pytest.raises(InputError, match=r"1\.csv starts before .*0\.csv ends"):
        read(tmp_path, text, "day,a,label\n05/01/2024,1,x\n", time_column="day")


def test_a_column_may_name_each_rows_domain(tmp_path):
    text = "a,week,label\n" + "".join(f"{n},{(10, 9)[n % 2]},x\n" for n in range(6))
    _, sets = read(tmp_path, text, domain_column="week")
    assert [(d.name, d.x[:, 0].tolist()) for d in sets] == [("9", [1, 3, 5]), ("10", [0, 2, 4])]


def test_a_folder_of_train_and_test_tables_is_one_source_with_its_split(tmp_path):
    (tmp_path / "Train.csv").write_text(CLEAN, "utf-8")
    (tmp_path / "test.tsv").write_text("label\tmass\twidth\nowl\t2\t1\n")
    found = data.load(tmp_path)
    assert found.x.tolist() == [*X, [1, 2]] and found.split.tolist() == [0, 0, 0, 0, 2]


ARFF = """% Birds
@relation birds
@attribute 'wing span' numeric
@attribute nest {1, 2}
@attribute seen date "yyyy-MM-dd"
@attribute kind {'barn owl', tit}

@data
1.5, 1, 2024-01-31, 'barn owl'
% A comment, with commas
?,2,2024-02-01,tit
3,1,2024-03-01,'barn owl'
"""


def test_every_format_gives_the_same_data(tmp_path):
    frame = pd.DataFrame(
        {
            "wing span": [1.5, None, 3],
            "nest": pd.Categorical([1, 2, 1]),
            "seen": pd.to_datetime(["2024-01-31", "2024-02-01", "2024-03-01"]),
            "kind": ["barn owl", "tit", "barn owl"],
        },
        index=[7, 3, 5],
    )
    frame.to_csv(tmp_path / "a.csv")
    frame.to_parquet(tmp_path / "a.parquet")
    frame.to_json(tmp_path / "a.jsonl", orient="records", lines=True, date_format="iso")
    frame.to_json(tmp_path / "a.json", orient="records", date_format="iso")
    frame.to_excel(tmp_path / "a.xlsx")
    (tmp_path / "a.arff").write_text(ARFF)
    expected = data.load(tmp_path / "a.arff")
    assert expected.x[:, 2:5].tolist() == [[1, 0, 9], [0, 1, 10], [1, 0, 39]]
    for source in (frame, (frame.drop(columns="kind"), frame["kind"]), *tmp_path.glob("a.[cpjx]*")):
        options = {} if isinstance(source, tuple) else {"label_column": "kind"}
        found = data.load(source, category_columns=["nest"], **options)
        assert (found.summary, found.columns) == (expected.summary, expected.columns), source


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.parquet", "a,label", "cannot read .*a.parquet"),
        ("a.jsonl", '{"a": 1, "label": 0}\n\n{"a": 2,', "line 3 of .*a.jsonl is not JSON"),
        ("a.jsonl", '{"a": [1], "label": 0}\n{"a": [1, 2], "label": 0}', "'a' .* one length"),
        ("a.arff", "@attribute a {x, y}\n@data\nx\n% z\nz\n", "line 5 of .*a.arff is not valid"),
        ("a.xlsx", "PK", "save it again as .xlsx"),
        ("a.xls", "", "a table in .xlsx"),
        ("a.svm", "1 1:1\n1 1:x\n0 2:1\n", "line 2 of .*a.svm is not LIBSVM"),
        ("a.svm", "", "no rows"),
    ],
)
def test_a_bad_file_of_another_format_is_named(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=message):
        data.load(tmp_path / name)


ROWS = st.lists(
    st.tuples(
        st.none() | st.integers(-(10**6), 10**6).map(lambda n: n / 4),
        st.sampled_from(["north", "süd, west", 'the "east"', "a;b"]),
        st.dates(datetime.date(1990, 1, 1), datetime.date(2030, 1, 1)),
        st.sampled_from(["owl", "sum", "2", "crème"]),
    ),
    min_size=2,
    max_size=12,
).map(lambda rows: [(0.5, "north", datetime.date(2000, 1, 20), "owl"), *rows, *rows[:1], rows[0]])
DIALECTS = st.fixed_dictionaries(
    {
        "delimiter": st.sampled_from(",;\t|"),
        "quoting": st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
        "lineterminator": st.sampled_from(["\n", "\r\n", "\r", "\n\n"]),
        "mark": st.sampled_from(".,"),
        "date": st.sampled_from(["%Y-%m-%d", "%d.%m.%Y", "%m/%d/%Y", "%d %B %Y"]),
        "gap": st.sampled_from(["", "NA", "?", "null"]),
        "title": st.sampled_from(["", "Survey\n", "# By hand, 2024\n\n"]),
        "case": st.sampled_from([str.lower, str.upper]),
        "encoding": st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    }
)


def written(path, rows, *, mark, date, gap, title, case, encoding, **dialect):
    text = io.StringIO()
    writer = csv.writer(text, **dialect)
    writer.writerow(map(case, ["mass", "site", "day", "label"]))
    for mass, site, day, label in rows:
        mass = gap if mass is None else f"{mass:.2f}".replace(".", mark)
        writer.writerow([mass, site, day.strftime(date), label])
    path.write_bytes((title + text.getvalue()).encode(encoding))
    return path


@hypothesis.given(ROWS, DIALECTS, st.data())
@hypothesis.settings(max_examples=60)
def test_any_dialect_and_any_cut_give_what_pandas_holds(tmp_path_factory, rows, dialect, draws):
    folder, cut = tmp_path_factory.mktemp("cut"), draws.draw(st.integers(1, len(rows) - 1))
    rows.append(rows[0])  # So that neither file ends on the only "sum".
    frame = pd.DataFrame(rows, columns=["mass", "site", "day", "label"])
    hypothesis.assume(frame["label"][cut - 1] != "sum")
    whole = [written(folder / "whole.csv", rows, **dialect)]
    parts = [
        written(folder / f"{i}.csv", p, **dialect) for i, p in enumerate((rows[:cut], rows[cut:]))
    ]
    expected, [held] = data.read([frame], ordered=True, category_columns="site")
    known = frame["mass"].notna().to_numpy()
    assert held.x[known, 0].tolist() == frame["mass"][known].tolist()
    ones = held.x[:, [name.startswith("site=") for name in held.columns]]
    np.testing.assert_array_equal(ones, pd.get_dummies(frame["site"]))
    for files in (whole, parts):
        schema, sets = data.read(files, ordered=True, category_columns="site")
        np.testing.assert_array_equal(np.concatenate([each.x for each in sets]), held.x)
        assert [schema.class_names[y] for each in sets for y in each.y] == frame["label"].tolist()
        assert schema.class_names == expected.class_names


@pytest.mark.slow
def test_data_without_tables_do_not_import_the_table_library():
    code = "import sys, cljax; cljax.data.load(([[1], [2]], [0, 0])); "
    code += "sys.exit('pyarrow' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
