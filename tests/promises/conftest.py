import shutil
from pathlib import Path

import pytest


@pytest.fixture
def unpack(tmp_path, monkeypatch):
    """Makes a fresh copy of all that a release stored the working folder."""

    def unpacked(release):
        shutil.unpack_archive(Path(__file__).parent / f"{release}.tar.xz", tmp_path, filter="data")
        monkeypatch.chdir(tmp_path)

    return unpacked
