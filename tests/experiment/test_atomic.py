import errno
from pathlib import Path

import pytest

from cljax.checks import RunFailed
from cljax.experiment.store import atomic


def test_a_failed_write_names_its_own_cause_and_keeps_the_old_file(tmp_path, monkeypatch):
    def read_only(*_, **__):
        raise OSError(errno.EROFS, "Read-only file system")

    path = tmp_path / "results.json"
    path.write_bytes(b"old")
    with monkeypatch.context() as patch, pytest.raises(RunFailed, match="Read-only") as raised:
        patch.setattr(Path, "open", read_only)
        patch.setattr(Path, "unlink", read_only)  # Such a disk refuses the cleaning up too.
        atomic.write_bytes(path, b"new")
    assert "space" not in str(raised.value) and path.read_bytes() == b"old"
