import errno
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from cljax.checks import RunFailed
from cljax.io import atomic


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


def test_writers_at_once_leave_one_whole_file_with_the_old_permissions(tmp_path):
    path, link = tmp_path / "model", tmp_path / "link"
    path.write_bytes(b"old")
    path.chmod(0o600)
    link.symlink_to(path)
    started = threading.Barrier(4)

    def write(letter):
        with atomic.writing(link) as file:
            file.write(letter * 1000)
            started.wait()
            file.write(letter * 1000)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, [b"a", b"b", b"c", b"d"]))
    assert path.read_bytes() in [letter * 2000 for letter in (b"a", b"b", b"c", b"d")]
    assert path.stat().st_mode & 0o777 == 0o600 and link.is_symlink()
    assert sorted(tmp_path.iterdir()) == [link, path]
