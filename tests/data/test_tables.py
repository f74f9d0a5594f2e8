import numpy as np
import pytest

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
        "0,1,2\n" + BODY,
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, text):
    found = load(tmp_path, text)
    assert found.x.tolist() == X and found.y.tolist() == [0, 1, 0, 1]
    assert found.class_names == ("café", "owl")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("-2", "NaN"), "line 3 .* 'NaN' in column 'width'"),
        (CLEAN.replace("1.5", ""), "line 2 .* '' in column 'width'"),
        (CLEAN.replace("1.5,1200.25", "NA,NA"), "line 2 .* 'NA'"),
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
        (b"PK\x03\x04\x00\x00\x01", "not a text table"),
    ],
)
def test_a_bad_or_ambiguous_table_is_named(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        load(tmp_path, text)


def test_options_settle_the_doubts(tmp_path):
    text = "a;note;b;split;group\n1,234;hi;0,5;train;p\n2,500;ho;7;test;q\n"
    options = {"label_column": "B", "ignore_columns": ["note"], "decimal": "comma"}
    found = load(tmp_path, text, regression=True, **options)
    np.testing.assert_allclose(np.hstack([found.x, found.targets]), [[1.234, 0.5], [2.5, 7]])
    assert found.split.tolist() == [0, 2] and found.class_names == ("p", "q")


def test_columns_are_matched_by_name_across_stages(tmp_path):
    first = load(tmp_path, CLEAN)
    swapped = load(tmp_path, "mass,width,label\n1,2,owl\n3,4,owl\n")
    assert data.aligned([first, swapped])[1].x.tolist() == [[2, 1], [4, 3]]
    with pytest.raises(InputError, match="column 'height'"):
        data.aligned([first, load(tmp_path, CLEAN.replace("mass", "height"))])
