"""Every method's run folders of 7326c1d open, predict as they did, and go on learning."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import cljax
from tests.helpers import results, train
from tests.promises.expected import expected_by, logged_steps, slow_but

EXPECTED = expected_by("7326c1d")


def first_rows():
    return np.concatenate([np.load(f"{name}.npz")["x"][:2] for name in ("first", "second")])


def probabilities(folder, flags):
    run, x = cljax.load_run(folder), first_rows()
    if "--ways" in flags:
        run = run.adapt(x + 1, [0, 1, 0, 1])
    if "images" in flags:
        x = np.stack([Image.open(f"images/kind {row}/{row:02}.png") for row in range(4)])
    return run.predict(x).probabilities


@pytest.mark.parametrize("name", slow_but(("images",), EXPECTED))
def test_a_run_predicts_and_resumes(name, unpack, capsys):
    unpack("7326c1d")
    flags, expected = EXPECTED[name]["flags"], EXPECTED[name]["probabilities"]
    finished, stopped = Path("finished", name), Path("stopped", name)
    np.testing.assert_allclose(probabilities(finished, flags), expected, atol=1e-5)

    assert train(finished, *flags, "--resume") == 0
    assert train(stopped, *flags, "--resume") == 0
    said = capsys.readouterr()
    assert "nothing to do" in said.out and "damaged" not in said.err
    # That release told vcbml of its boundaries. A stopped run goes on by today's rule.
    tolerance = 1e-3 if name.startswith("vcbml") else 1e-4
    np.testing.assert_allclose(probabilities(stopped, flags), expected, atol=tolerance)
    for key in ("accuracy", "domains"):
        assert results(stopped)[key] == results(finished)[key]
    assert logged_steps(stopped) == logged_steps(finished)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["derpp", "ewc"])
def test_a_run_learns_a_new_class(name, unpack):
    unpack("7326c1d")
    x = -np.load("first.npz")["x"]
    np.savez("later.npz", x=x, y=np.full(len(x), 4))
    going_on = ["--data", "later.npz", "--epochs", "30", "--learning-rate", "0.05"]
    assert train("next", "--from", f"finished/{name}", *going_on) == 0
    run = cljax.load_run("next")
    assert run.class_names == ("0", "1", "2", "3", "4")
    assert np.mean(run.predict(x).probabilities.argmax(1) == 4) > 0.9
