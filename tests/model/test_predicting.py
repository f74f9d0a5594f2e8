"""`cljax.predict`, `cljax.export` and `Trained`."""

import json
import os
import shutil
import subprocess
import sys
import tracemalloc

import jax
import numpy as np
import pytest
from PIL import Image

import cljax
from cljax import encoders, export, predict
from tests.encoders import tiny
from tests.helpers import train
from tests.model.weeks import photographs, read, rows, table

EARLIER = "input,prediction,confidence,novelty\na.png,owl,1,0\n"
WITHOUT_CLJAX = """
import json, pathlib, sys
sys.modules["cljax"] = sys.modules["flax"] = None
import jax.export, numpy as np
folder = pathlib.Path(sys.argv[1])
model = jax.export.deserialize(bytearray((folder / "model.jax").read_bytes()))
inputs = list(np.load(sys.argv[2]).values())
found = [model.call(*(x[:count] for x in inputs))["probabilities"].tolist() for count in (1, None)]
print(json.dumps([json.loads((folder / "model.json").read_bytes())["classes"], *found]))
"""


def labelled(run, *arguments, out):
    assert predict.main([*map(str, (run, *arguments, "--out", out))]) == 0
    return read(out)


def exported(run, out, *flags):
    assert export.main([*map(str, (run, "--out", out, *flags))]) == 0
    return jax.export.deserialize(bytearray((out / "model.jax").read_bytes()))


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("serving")
    photographs(folder / "photos", [0, 1, 5, 6], 10)
    flags = ("--data", folder / "photos", "--encoder", tiny.write_vit(folder / "vit"))
    assert train(folder / "run", "--method", "slda", *flags) == 0
    shutil.rmtree(folder / "photos")
    return folder


def test_a_folder_is_labelled_but_for_what_cannot_be_read(home, tmp_path, capsys):
    new = photographs(tmp_path / "new", [0, 5, 6, 3], 3, seed=1)
    (new / "owl/broken.jpg").write_text("not a picture")
    shutil.copy(new / "owl/0.png", tmp_path / "@one.png")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path)
        found = labelled(home / "run", "new", "@one.png", "absent.png", out="labels.csv")
    said = capsys.readouterr()
    assert "broken.jpg" in said.err and "absent.png" in said.err and "2 could not" in said.out
    assert list(found[0]) == ["input", "prediction", "confidence", "novelty", "novel", "error"]
    unread = {index: row["input"] for index, row in enumerate(found) if row["error"]}
    assert unread == {9: "new/owl/broken.jpg", 14: "absent.png"} and not found[9]["prediction"]
    found = [row for row in found if not row["error"]]
    assert len(found) == 13
    assert (tmp_path / "labels.csv").read_bytes().startswith(b"\xef\xbb\xbfinput")
    assert (found[-1]["input"], found[-1]["prediction"]) == ("'@one.png", "owl")
    known = [row for row in found[:-1] if "bee" not in row["input"]]
    assert [row["prediction"] for row in known[::3]] == ["'=SUM(A1)", "owl", "émeu"]
    strange = [float(row["novelty"]) for row in found if "bee" in row["input"]]
    assert min(strange) > max(float(row["novelty"]) for row in known)
    assert min(strange) > float(said.out.split("above ")[1].split(",")[0]) > 0


def test_images_of_any_size_and_one_alone_get_the_same_answers(home, tmp_path):
    paths = sorted(photographs(tmp_path, [0, 1], 9, seed=2).glob("*/*.png"))
    run, arrays = cljax.load_run(home / "run"), [np.asarray(Image.open(path)) for path in paths]
    together = run.predict(paths)
    assert together.values.tolist() == [path.parent.name for path in paths]
    np.testing.assert_allclose(run.predict(arrays).novelty, together.novelty, atol=1e-5)
    np.testing.assert_allclose(run.predict(arrays[3]).novelty, together.novelty[3:4], atol=1e-5)


@pytest.mark.slow
def test_memory_stays_flat_over_a_large_folder(home, tmp_path):
    run, peaks = cljax.load_run(home / "run"), []
    Image.new("RGB", (150, 150)).save(tmp_path / "black.png")
    for count in (256, 512, 3584):  # The first compiles. From the second on, two batches are held.
        tracemalloc.start()
        assert (
            sum(len(a.values) for _, a in run.predict_batches([tmp_path / "black.png"] * count))
            == count
        )
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] - peaks[1] < (3584 - 512) * 16 * 16 * 3


def test_an_export_runs_without_cljax_at_any_batch_size(home, tmp_path):
    paths = sorted(photographs(tmp_path / "new", [1, 3], 3, seed=3).glob("*/*.png"))
    assert export.main([str(home / "run"), "--out", str(tmp_path / "model")]) == 0
    np.savez(tmp_path / "x.npz", encoders.load(home / "vit").prepare(paths))
    command = [sys.executable, "-c", WITHOUT_CLJAX, tmp_path / "model", tmp_path / "x.npz"]
    classes, one, every = json.loads(subprocess.check_output(command, cwd=tmp_path))
    run = cljax.load_run(home / "run")
    assert tuple(classes) == run.class_names and (tmp_path / "model/preprocessing.json").exists()
    np.testing.assert_allclose(every, run.predict(paths).probabilities, atol=1e-4)
    np.testing.assert_allclose(one, every[:1], atol=1e-4)


def test_an_encoder_that_has_moved_is_found_and_another_is_refused(home, tmp_path):
    moved = shutil.copytree(home / "vit", tmp_path / "vit")
    assert cljax.load_run(home / "run", encoder=moved).schema.encoder["name"] == str(moved)
    with pytest.raises(cljax.InputError, match="no longer has the weights"):
        cljax.load_run(home / "run", encoder=tiny.write_vit(moved, seed=1))


@pytest.mark.parametrize("tuned", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_table_of_texts_is_labelled_and_exported(tuned, tmp_path):
    frame = rows([0, 1, 2], 60)[["a", "label"]]
    frame["text"] = [f"where is my {name} {n}" for n, name in enumerate(frame["label"])]
    frame.to_csv(tmp_path / "t.csv", index=False)
    flags = ("--data", tmp_path / "t.csv", "--encoder", tiny.write_bert(tmp_path / "bert"))
    flags += ("--lora-rank", 2, "--ignore-columns", "a") if tuned else ()
    assert train(tmp_path / "run", "--method", "sgd", *flags, "--epochs", 50) == 0
    frame[["text", "a"]].to_csv(tmp_path / "new.tsv", sep="\t", index=False)
    found = labelled(tmp_path / "run", tmp_path / "new.tsv", out=tmp_path / "out.csv")
    assert found[0]["input"] == f"{tmp_path}/new.tsv:2"
    assert np.mean([row["prediction"] for row in found] == frame["label"]) > 0.9
    ids = encoders.load(tmp_path / "bert").prepare(frame["text"])[:, :20]
    others = [] if tuned else [np.float32(frame[["a"]])]
    chances = exported(tmp_path / "run", tmp_path / "model").call(ids, *others)["probabilities"]
    np.testing.assert_allclose(chances.max(1), [float(r["confidence"]) for r in found], atol=1e-3)


def test_a_regression_is_written_in_its_own_units(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.arange(100.0), y=np.arange(100.0)[:, None] * [10, -1])
    flags = ("--data", tmp_path / "a.npz", "--regression", "--width", 16, "--learning-rate", 0.01)
    assert train(tmp_path / "run", "--method", "sgd", *flags) == 0
    row = labelled(tmp_path / "run", tmp_path / "a.npz", out=tmp_path / "out.csv")[50]
    found = [float(row["prediction"]), float(row["prediction_2"])]
    assert found == pytest.approx([500, -50], rel=0.05) and row["confidence"] == ""


def test_a_table_gets_a_row_for_each_row_and_a_warning_for_each_fault(tmp_path, capsys):
    known, out = rows([0, 1]).assign(label=["EU", "NA"] * 20), tmp_path / "out.csv"
    first = tmp_path / (os.fsdecode(b"caf\xe9.csv") if sys.platform == "linux" else "a.csv")
    known.to_csv(first, sep=";", decimal=",", index=False)
    assert train(tmp_path / "run", "--method", "ncm", "--data", first) == 0
    known.assign(a=[f"bad {n}" if n % 4 else 50 for n in range(40)]).to_excel(tmp_path / "b.xlsx")
    capsys.readouterr()
    found = labelled(tmp_path / "run", tmp_path / "b.xlsx", out=out)
    assert [bool(row["error"]) for row in found] == [n % 4 > 0 for n in range(40)]
    [warning] = capsys.readouterr().err.splitlines()
    assert "line 3 " in warning and "29 more like it" in warning

    vague = tmp_path / "c.test"
    known[["b"]].assign(a=50.125).to_csv(vague, sep=";", float_format="%.3f")
    assert predict.main([str(tmp_path / "run"), str(vague), "--out", str(out)]) != 0
    assert "--decimal point or comma" in capsys.readouterr().err
    found = labelled(tmp_path / "run", vague, first, "--decimal", "point", out=out)
    assert len(found) == 41 and found[0]["prediction"] and "no decimal point" in found[-1]["error"]
    found = labelled(tmp_path / "run", first, out=out)
    assert [row["prediction"] for row in found] == known["label"].tolist()


OWN = """
import cljax
@cljax.method("episodic")
def own(model, optimizer):
    return cljax.protonet(model, optimizer)
"""


@pytest.mark.parametrize(
    "method", ["protonet", *(pytest.param(m, marks=pytest.mark.slow) for m in ("maml", "own"))]
)
def test_an_episodic_answer_never_depends_on_its_neighbours(method, tmp_path):
    (tmp_path / "mine.py").write_text(OWN)
    name, trust = (
        (f"{tmp_path}/mine.py:own", ["--allow-import"]) if method == "own" else (method, [])
    )
    flags = ("--data", photographs(tmp_path / "all", range(8)), "--image-size", 16, "--ways", 2)
    flags += ("--shots", 2, "--queries", 2, "--test-queries", 2, "--budget", "smoke")
    assert train(tmp_path / "run", "--method", name, *flags) == 0
    support = photographs(tmp_path / "support", [1, 2], 3, seed=1)
    paths = sorted(photographs(tmp_path / "new", [1, 2], 3, seed=2).glob("*/*.png"))
    found = labelled(
        tmp_path / "run", *paths, "--support", support, *trust, out=tmp_path / "out.csv"
    )
    assert [row["prediction"] for row in found] == [path.parent.name for path in paths]
    run = cljax.load_run(tmp_path / "run", allow_import=True)
    apart, joint = run.adapt(support), run.adapt(support, transductive=True)
    together = apart.predict(paths).novelty
    np.testing.assert_allclose(apart.predict(paths[:3]).novelty, together[:3], rtol=1e-4)
    np.testing.assert_allclose(apart.predict(paths[4]).novelty, together[4:5], rtol=1e-4)
    assert not np.allclose(joint.predict(paths[:3]).novelty, joint.predict(paths).novelty[:3])
    model = exported(tmp_path / "run", tmp_path / "model", "--support", support, *trust)
    np.testing.assert_allclose(model.call(run.schema.inputs(paths))["novelty"], together, rtol=1e-3)
    assert predict.main([str(tmp_path / "run"), str(paths[0]), *trust, "--out", "none.csv"]) == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("absent a.csv --out out.csv", "is not a run folder"),
        ("RUN a.csv --out a.csv", "would be lost"),
        ("RUN . --out a.csv", "would be lost"),
        ("RUN a.csv --out out.txt", "ends in .csv"),
        ("RUN absent.png --out out.csv", "no input could be labelled"),
        ("RUN a.csv --out out.csv", "one column of image paths"),
        ("RUN a.csv --out out.csv --support a.csv", "does not adapt"),
        ("RUN a.csv --out out.csv --seed 3", "has the seeds"),
    ],
)
def test_bad_input_loses_nothing(home, arguments, message, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table(tmp_path / "a.csv", [0, 1])
    (tmp_path / "out.csv").write_text(EARLIER)
    assert predict.main(arguments.replace("RUN", str(home / "run")).split()) == 2
    assert message in capsys.readouterr().err.splitlines()[-1]
    assert (tmp_path / "out.csv").read_text() == EARLIER and len(list(tmp_path.iterdir())) == 2
    assert export.main([str(home / "run"), "--out", "."]) == 2
