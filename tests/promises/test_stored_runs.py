"""Run folders that a release wrote open, predict the same and resume. `pin.py` made them."""

import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest

from tests.helpers import results, train
from tests.promises import pin

QUICK = ("table", "images", "ewc")


def cases():
    for archive in sorted(Path(__file__).parent.glob("*.tar.xz")):
        with tarfile.open(archive) as opened:
            expected = json.load(opened.extractfile("./expected.json"))
        for name, case in expected.items():
            marks = () if name in QUICK else pytest.mark.slow
            yield pytest.param(archive, name, case, marks=marks, id=f"{archive.name[:7]}-{name}")


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    root = tmp_path_factory.mktemp("released")
    for archive in Path(__file__).parent.glob("*.tar.xz"):
        shutil.unpack_archive(archive, root / archive.name, filter="data")
    return root


@pytest.mark.parametrize(("archive", "name", "case"), list(cases()))
def test_a_released_run(archive, name, case, unpacked, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(unpacked / archive.name)
    inputs, flags = pin.write_data(tmp_path), case["flags"]
    finished, stopped = Path("finished", name), Path("stopped", name)
    found = pin.predictions(finished, flags, *inputs)
    np.testing.assert_allclose(found, case["probabilities"], atol=1e-5)

    assert train(finished, *flags, "--resume") == 0
    assert train(stopped, *flags, "--resume") == 0
    said = capsys.readouterr()
    assert "nothing to do" in said.out and "damaged" not in said.err
    found = pin.predictions(stopped, flags, *inputs)
    np.testing.assert_allclose(found, case["probabilities"], atol=1e-4)
    for key in ("accuracy", "domains"):
        assert results(stopped)[key] == results(finished)[key]
    steps = [
        [
            json.loads(line)["step"]
            for line in (run / "scalars/seed-0.jsonl").read_text().splitlines()
        ]
        for run in (finished, stopped)
    ]
    assert steps[0] == steps[1]
