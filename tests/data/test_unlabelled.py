"""Encoders in reading, and inputs that have no labels."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from cljax import InputError, data
from cljax.io import migrations
from tests.data.test_named import IMAGES, write_pack

X = np.random.default_rng(0).integers(0, 256, (6, 8, 10, 3), np.uint8)
TEXTS = ["where is my card", "my card, it is late", "how do I top up", "top up by bank, please"]
TABLE = pd.DataFrame({"text": TEXTS, "age": [20, 30, 40, 50], "intent": ["card"] * 2 + ["top"] * 2})


class Encoder:
    def __init__(self, modality, dtype=np.float32):
        self.modality, self.dtype, self.seen = modality, dtype, []

    def __call__(self, inputs):
        self.seen += list(inputs)
        return np.array([self.one(each) for each in inputs], self.dtype)

    def one(self, each):
        if self.modality == "text":
            return len(each), each.count(" ")
        image = each() if callable(each) else Image.open(each) if isinstance(each, Path) else each
        return np.shape(image)[0], np.asarray(image).sum()


@pytest.fixture
def photos(tmp_path):
    for row, image in enumerate(X):
        (tmp_path / "photos" / "ab"[row // 3]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(tmp_path / "photos" / "ab"[row // 3] / f"{row}.png")
    return tmp_path / "photos"


def test_text_goes_through_the_encoder_and_other_columns_follow_it():
    shown = []
    with pytest.raises(
        InputError, match=r"column 'text' .* --encoder sentence-transformers/all-Mini"
    ):
        data.read(TABLE, announce=shown.append)
    assert "2 classes: card (2), top (2)" in shown[0].describe()
    schema, [found] = data.read(TABLE, encode=Encoder("text"))
    assert found.x.tolist() == [[len(t), t.count(" "), 20 + 10 * i] for i, t in enumerate(TEXTS)]
    assert schema.quantities.tolist() == [False, False, True]
    np.testing.assert_array_equal(schema.inputs(TABLE, encode=Encoder("text")), found.x)
    with pytest.raises(InputError, match="takes one column alone"):
        data.read(TABLE, encode=Encoder("text", np.int32))
    with pytest.raises(InputError, match="has no text input"):
        data.read(TABLE[["age", "intent"]], encode=Encoder("text"))


def test_texts_come_as_a_list_a_string_a_table_or_lines(tmp_path):
    encode = Encoder("text", np.int32)
    schema, [found] = data.read((TEXTS, TABLE["intent"]), encode=encode)
    assert found.x.dtype == np.int32 and not schema.quantities.any()
    (tmp_path / "a.txt").write_text("\n".join(TEXTS))
    TABLE[["text"]].to_csv(tmp_path / "a.csv", index=False)
    for given in (TEXTS, TABLE["text"], TABLE, tmp_path / "a.txt", str(tmp_path / "a.csv")):
        np.testing.assert_array_equal(schema.inputs(given, encode=encode), found.x)
    assert schema.inputs("no", encode=encode).tolist() == [[2, 0]]


def test_an_encoder_gets_paths_or_functions_and_named_sets_as_stored(photos, tmp_path):
    expected = [[8, image.sum()] for image in X]
    for source in (photos, shutil.make_archive(photos, "zip", photos)):
        encode = Encoder("image")
        schema, [found] = data.read(source, encode=encode, image_size=4)
        assert all(isinstance(each, Path) or callable(each) for each in encode.seen)
        assert found.x.tolist() == expected == schema.inputs(source, encode=encode).tolist()
    assert schema.inputs(X[0], encode=encode).tolist() == expected[:1]
    dim = IMAGES[:, :20, :20, None] // 4
    write_pack(tmp_path, images=dim, class_split=np.array(["train", "test"]))
    schema, [found] = data.read("omniglot", tmp_path, encode=encode)
    assert found.x.tolist() == [[20, image.sum()] for image in dim] and not schema.stretched


def test_images_come_in_any_form(photos, tmp_path):
    schema, files = data.survey(photos), sorted(photos.glob("*/*"))
    np.save(tmp_path / "x.npy", X)
    np.savez(tmp_path / "x.npz", anything=X)
    (tmp_path / "x.csv").write_text("\n".join(["file", *map(str, files)]))
    for given in (
        *(photos, files, [photos / "a", *files[3:]], shutil.make_archive(photos, "zip", photos)),
        *(X, list(X), X / 255, X.transpose(0, 3, 1, 2), map(Image.fromarray, X)),
        *tmp_path.glob("x.*"),
    ):
        np.testing.assert_array_equal(schema.inputs(given), X)
    for given in (X[0], X[0].transpose(2, 0, 1), Image.fromarray(X[0]), str(files[0])):
        np.testing.assert_array_equal(schema.inputs(given), X[:1])
    mixed = schema.inputs([X[0], np.full((50, 30), 7, np.uint8), np.ones((9, 9, 3))])
    assert (mixed[0] == X[0]).all() and (mixed[1] == 7).all() and (mixed[2] == 255).all()


def test_bad_files_are_reported_and_the_rest_are_read_in_bounded_batches(photos):
    schema = data.survey(photos)
    (photos / "a/1.png").write_bytes(b"junk")
    (photos / "b/9.heic").write_bytes(b"junk")
    found = list(schema.batches([photos, photos / "gone"], batch_size=4))
    assert [len(batch.x) for batch in found] == [3, 2, 0]
    assert [Path(name).stem for batch in found for name in batch.names] == list("02345")
    np.testing.assert_array_equal(np.concatenate([batch.x for batch in found]), X[[0, 2, 3, 4, 5]])
    assert [Path(name).name for b in found for name, _ in b.errors] == ["1.png", "9.heic", "gone"]


def test_a_tables_rows_come_with_or_without_their_label_and_header(tmp_path):
    schema = data.survey({"label": list("xxyy"), "a": [1, 2, 3, 4], "b": list("pqpq")})
    for text in ("b;a\nq;7\np;8\n", "label,a,b\n,7,q\n?,8,p\n", "7,q\n8,p\n"):
        (tmp_path / "t.csv").write_text(text)
        assert schema.inputs(tmp_path / "t.csv").tolist() == [[7, 0, 1], [8, 1, 0]]
    for given in ({"a": 7, "b": "q"}, [{"a": 7, "b": "q"}], [7, "q"], [[7, "q"]], [7, 0, 1]):
        assert schema.inputs(given).tolist() == [[7, 0, 1]]
    (tmp_path / "t.csv").write_text("a,b\n1,p\nten,p\n\n3,p\n")
    (batch,) = schema.batches(tmp_path / "t.csv")
    assert [name[-2:] for name in batch.names] == [":2", ":5"] and batch.x[:, 0].tolist() == [1, 3]
    assert "line 3" in batch.errors[0][1]
    assert schema.inputs({"a": 1}).tolist() == [[1, 0, 0]]
    with pytest.raises(InputError, match="no column 'a'"):
        schema.inputs({"c": [1]})


def answers(schema, path, text, **options):
    """Each input's line, in order, with its features or its error."""
    path.write_text(text)
    (batch,) = schema.batches(path, **options)
    found = dict(zip(batch.names, batch.x.tolist(), strict=True)) | dict(batch.errors)
    return dict(sorted((int(name.rpartition(":")[2]), each) for name, each in found.items()))


def test_every_row_of_a_table_gets_an_answer_or_an_error(tmp_path):
    schema = data.survey({"a": [1, 2, 3, 2], "b": [4, 5, 6, 5], "label": list("xxyy")})
    path = tmp_path / "adult.test"
    assert answers(schema, path, "7,\n,\n8,9\n1,2\n") == {
        1: [7, 5],
        2: [2, 5],
        3: [8, 9],
        4: [1, 2],
    }
    found = answers(schema, path, "a,b\ncm,kg\n1,2\n3\n4,5,6\n7,8\n9,1\n")
    assert "row of units" in found[2] and "1 cells" in found[4] and "3 cells" in found[5]
    assert [found[3], found[6], found[7]] == [[1, 2], [7, 8], [9, 1]]
    found = answers(schema, tmp_path / "a.jsonl", '{"a": 1, "b": 2}\n{"a": \n{"a": 3}\n')
    assert found[1] == [1, 2] and "not JSON" in found[2] and found[3] == [3, 5]

    encode = Encoder("text")
    schema = data.read(TABLE[["text", "intent"]], encode=encode)[0]
    for text in ("text,intent\n#fail my card is lost,\nhi,top\n", "#fail my card is lost\nhi\n"):
        found = answers(schema, tmp_path / "a.csv", text, encode=encode)
        assert list(found.values()) == [[21, 4], [2, 0]]
    found = answers(schema, tmp_path / "a.csv", "text\nhi, you\nyes, me\n", encode=encode)
    assert found == {2: [7, 1], 3: [7, 1]}


def first_schema(problem):
    results = {"method": "er", "config": {}, "problem": problem | {"outputs": 2}}
    return data.Schema.from_json(migrations.results(results)["schema"])


def test_a_run_of_format_1_gives_a_schema(tmp_path):
    problem = {"shape": [2], "dtype": "float32", "regression": False, "stretched": False}
    problem |= {"class_names": ["y", "x"], "columns": ["a", "b"], "input_scaling": [[5, 6], [1, 1]]}
    (tmp_path / "t.csv").write_text("b,kind,a\n1,x,2\n3,w,\n4,x,9\n")
    schema, [found] = data.read(tmp_path / "t.csv", schema=first_schema(problem))
    assert found.x.tolist() == [[2, 1, 0], [5, 3, 1], [9, 4, 0]] and schema.class_names == (
        "y",
        "x",
        "w",
    )
    problem |= {"shape": [28, 28, 3], "dtype": "uint8", "columns": None, "stretched": True}
    x = first_schema(problem | {"input_scaling": None}).inputs(IMAGES[0] // 2)
    assert x.shape == (1, 28, 28, 3) and x.max() == 255
