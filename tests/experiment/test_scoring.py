"""`python -m cljax.score`."""

import numpy as np
import pytest

import cljax
from cljax import score
from tests.helpers import results, train
from tests.model.weeks import rows


def said(capsys, *arguments, status=0):
    capsys.readouterr()
    assert score.main(list(map(str, arguments))) == status
    return " ".join("".join(capsys.readouterr()).split())


def test_the_accuracy_is_that_of_the_predictions_and_an_unknown_class_is_wrong(tmp_path, capsys):
    known = rows([0, 1, 2])
    model = cljax.Classifier("ncm").fit(known.drop(columns="label"), known.label)
    model.save(tmp_path / "model.npz")
    other = rows([2, 0, 3, 1], seed=1).assign(extra=1.5)
    other.loc[:2, "label"], other.loc[5, "a"] = "ant", np.nan
    other[other.columns[::-1]].to_csv(tmp_path / "other.csv", index=False)
    before = (tmp_path / "model.npz").read_bytes()
    text = said(capsys, tmp_path / "model.npz", tmp_path / "other.csv")
    expected = np.mean(model.predict(other[list("abcdefgh")]) == other.label)
    assert expected < 0.75 and f"other 40 examples {100 * expected:.2f}" in text
    assert "no class bee" in text and (tmp_path / "model.npz").read_bytes() == before
    assert "is for an episodic" in said(
        capsys, tmp_path / "model.npz", tmp_path / "other.csv", "--test-ways", 3, status=2
    )


def test_a_regression_gets_its_score_on_the_test_part_of_a_split(tmp_path, capsys):
    x = np.random.default_rng(0).normal(size=(200, 2))
    np.savez(tmp_path / "line.npz", x=x, y=x.sum(1), split=np.resize(["train", "test"], 200))
    flags = "--method", "sgd", "--regression", "--network", "linear", "--epochs", 2
    assert train(tmp_path / "run", *flags, "--data", tmp_path / "line.npz") == 0
    text = said(capsys, tmp_path / "run", tmp_path / "line.npz")
    assert f"100 examples {results(tmp_path / 'run')['score'][0][-1][0]:.4g}" in text
    assert "only its test part" in text


@pytest.mark.parametrize("method", ["protonet", "maml"])
def test_an_episodic_model_repeats_its_runs_test_or_takes_more_ways(tmp_path, capsys, method):
    flags = "--budget", "smoke", "--network", "mlp", "--domains", "textures"
    assert train(tmp_path, "--method", method, *flags) == 0
    own = 100 * results(tmp_path)["accuracy"][0][-1][0]
    assert f"4 5-way episodes {own:.2f}" in said(capsys, tmp_path, "textures")
    wider = tmp_path, "palettes", "--test-ways", 30, "--test-shots", 2
    if method == "maml":
        assert "--test-ways cannot be more" in said(capsys, *wider, status=2)
    else:
        assert "palettes 4 30-way episodes" in said(capsys, *wider)
