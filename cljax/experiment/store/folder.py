"""The run folder: who may write it, and which experiment it belongs to."""

import contextlib
import functools
import itertools
import json
import re
import shutil
import tomllib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import filelock

from cljax import plugins
from cljax.checks import InputError
from cljax.experiment.config import Config, Options
from cljax.experiment.stored_settings import changed_settings, request_of
from cljax.io import atomic, migrations
from cljax.io.formats import FORMATS, check_format
from cljax.io.stored_models import LEDGER, MODELS, TESTS, read_results
from cljax.model.settings import flag

if TYPE_CHECKING:
    from cljax.data import Dataset

_REQUEST_KEYS = {"method": str, "benchmark": str, "budget": str, "seeds": list}
_REQUEST_KEYS |= {"settings": dict, "sweep": dict, "data": dict}
_LOGS = ("scalars", "tensorboard")
_OURS = (
    "run.json",
    "results.json",
    "checkpoints",
    "accuracy.png",
    *_LOGS,
    "splits.npz",
    TESTS,
    LEDGER,
    MODELS,
)


def choose(config: Config, options: Options) -> Path:
    """The folder given, or else the first free default one; when resuming, the last used."""
    if options.out is not None:
        return Path(options.out).expanduser().resolve()
    stem = Path(
        "runs", re.sub(r"[^\w.-]+", "-", f"{config.method}-{config.benchmark}").lstrip(".-")
    ).resolve()
    previous = stem
    for number in itertools.count(1):
        path = stem if number == 1 else stem.with_name(f"{stem.name}-{number}")
        if not _holds_run(path):
            break
        previous = path
    return previous if options.resume else path


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """Makes a folder, and holds it against other processes. The lock dies with its process.

    If bad input shows before anything is saved, what was made is removed, so that the corrected
    command can use the same folder.
    """
    made = list(itertools.takewhile(lambda folder: not folder.exists(), (path, *path.parents)))
    lock = filelock.FileLock(path / ".lock", blocking=False)
    try:
        path.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout:
        raise InputError(f"another process is writing {path}: wait, or change --out") from None
    except OSError as error:
        raise InputError(f"cannot write to {path} ({error.strerror}): change --out") from error
    unclaimed = not has_progress(path)
    try:
        yield
    except InputError:
        if unclaimed and not (path / "checkpoints").exists():
            with contextlib.suppress(OSError):
                _clear(path)
                (path / ".lock").unlink(missing_ok=True)
                for folder in made:
                    folder.rmdir()
        raise
    finally:
        lock.release()


def claim(
    path: Path,
    config: Config,
    data: dict[str, Any],
    resume: bool,
    warn: Callable[[str], None],
    schema: dict[str, Any],
) -> None:
    """Marks a folder as this experiment's, or checks that it already is."""
    code = {reference: plugins.fingerprint(reference) for reference in config.code}
    wanted = {"format": FORMATS["run"], **asdict(config), "data": data, "code": code, **schema}
    outdated = [reference for reference in code if code[reference] != _as_first_met(reference)]
    if not has_progress(path):
        if outdated:  # As in a notebook: the old code would run under the new file's hash.
            raise InputError(f"{outdated[0]} has changed since it was imported: restart Python")
        _clear(path)
        atomic.write_json(path / "run.json", wanted)
        return
    if not resume:
        raise InputError(f"{path} already holds a run: add --resume, or change --out")
    stored = read_request(path)
    check_request(path, stored, config, data)
    for change in _edited_code(stored, config):
        warn(f"{change}, and may change its end")


def check_request(
    path: Path, stored: dict[str, Any], config: Config, data: dict[str, Any] | None = None
) -> None:
    """Refuses what is stored at `path`, unless it has this run's settings, data and code.

    Nothing is resumed or called finished without this check. A run that has not ended may go on
    with edited code, so that mending a crash does not cost its checkpoints.

    Args:
        data: Each data set's summary. Without them, the rest is checked before any data are read.
    """
    differences = _differences(stored, {**asdict(config), "data": data or {}})
    if (path / "results.json").exists():
        differences += _edited_code(stored, config)
    if differences:
        raise InputError(
            f"{path} holds another run ({'; '.join(differences)}): delete it, or change --out"
        )


def has_progress(path: Path) -> bool:
    """Whether a folder holds anything to lose. A run that ended before its first save does not."""
    if any((path / name).exists() for name in ("checkpoints", "results.json", "accuracy.png")):
        return True
    with contextlib.suppress(InputError):
        return not read_request(path)
    return _holds_run(path)


def read_request(path: Path) -> dict[str, Any]:
    """What a run was asked to do, from its `run.json`."""
    try:
        stored = json.loads((path / "run.json").read_bytes())
        check_format("run", int(stored["format"]), path)
        typed = {key: kind(stored[key]) for key, kind in _REQUEST_KEYS.items()}
        return migrations.request(stored | typed)
    except InputError:
        raise
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"{path / 'run.json'} is missing or damaged ({error}): restore it, or change --out"
        ) from error


def read_config(path: Path) -> dict[str, Any]:
    """What --config names: a run's folder or `results.json`, or a TOML or JSON file of flags."""
    if path.is_dir():
        if not (path / "run.json").exists():
            raise InputError(f"{path} has no run.json: give --config the folder of a single run")
        return read_request(path) | {"begun": {}, "spare_outputs": 0}
    try:
        text = path.read_text("utf-8-sig")
        found = json.loads(text) if path.suffix.lower() == ".json" else tomllib.loads(text)
        found = {name.replace("-", "_"): value for name, value in found.items()}
    except (OSError, ValueError, AttributeError) as error:
        raise InputError(f"cannot read {path} as settings ({error})") from error
    if "format" in found:
        return request_of(read_results(path))
    return {"flags": found, "method": found.pop("method", None)}


def note_splits(path: Path, datasets: Sequence["Dataset"]) -> None:
    """Records each split that cljax made: "0" is the first data set's, and so on."""
    import numpy as np  # The command line reads run folders before NumPy has loaded.

    made = {str(i): d.split for i, d in enumerate(dict.fromkeys(datasets)) if d.split_made}
    if made and not (path / "splits.npz").exists():
        with atomic.writing(path / "splits.npz") as file:
            np.savez_compressed(file, allow_pickle=False, **made)


def _clear(path: Path) -> None:
    for name in _LOGS:
        shutil.rmtree(path / name, ignore_errors=True)
    for name in ("run.json", "splits.npz"):
        (path / name).unlink(missing_ok=True)


def _holds_run(path: Path) -> bool:
    return any((path / name).exists() for name in _OURS)


def _differences(stored: dict[str, Any], wanted: dict[str, Any]) -> list[str]:
    request = [
        f"{flag(name)} was {stored[name]}, not {wanted[name]}"
        for name in ("method", "benchmark", "budget", "seeds", "sweep")
        if json.dumps(stored[name]) != json.dumps(wanted[name])  # A sweep's order counts too.
    ]
    if _last_names(stored.get("sources", [])) != _last_names(wanted["sources"]):
        request.append(f"--data was {' '.join(stored.get('sources', [])) or 'not given'}")
    parents = stored.get("parent", {}), wanted["parent"]
    if parents[0].get("sha256") != parents[1].get("sha256"):
        request.append(f"--from was {parents[0].get('run', 'not given')}, as it stood then")
    if _last_names(parents[0].get("subtract", [])) != _last_names(parents[1].get("subtract", [])):
        request.append(f"--subtract was {' '.join(parents[0].get('subtract', [])) or 'not given'}")
    return (
        request
        or changed_settings(wanted["method"], stored["settings"], wanted["settings"])
        or [
            f"the data in {name} have changed"
            for name, summary in wanted["data"].items()
            if stored["data"].get(name, {}).get("sha256") != summary["sha256"]
        ]
    )


@functools.cache
def _as_first_met(reference: str) -> str | None:
    """The hash of a user's file when this process first ran it. Python imports a file only once."""
    return plugins.fingerprint(reference)


def _edited_code(stored: dict[str, Any], config: Config) -> list[str]:
    return [
        f"the file of {reference} has changed since the run began"
        for reference, digest in stored.get("code", {}).items()
        if reference in config.code and plugins.fingerprint(reference) != digest
    ]


def _last_names(sources: list[str]) -> list[str]:
    """Sources are compared by these, so that data may move to another folder."""
    return [Path(source).name for source in sources]
