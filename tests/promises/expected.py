"""What the tests of stored things compare with."""

import json
import tarfile
from pathlib import Path

import pytest


def expected_by(release):
    """The answers that a release's stored models gave under that release."""
    with tarfile.open(Path(__file__).parent / f"{release}.tar.xz") as archive:
        return json.load(archive.extractfile("./expected.json"))


def slow_but(quick, names):
    """A test's cases, of which only a few are in the fast tier."""
    return [pytest.param(name, marks=() if name in quick else pytest.mark.slow) for name in names]


def logged_steps(run):
    lines = Path(run, "scalars/seed-0.jsonl").read_text("utf-8").splitlines()
    return [json.loads(line)["step"] for line in lines]
