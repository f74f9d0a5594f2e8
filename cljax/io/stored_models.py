"""Reads a MODEL, which is a saved file or a finished run's folder, as a header and arrays.

This module imports neither JAX nor, until it is needed, NumPy, so that a command can refuse a bad
path at once. `docs/formats.md` describes the files.
"""

import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from cljax.checks import InputError, blaming
from cljax.io import atomic, migrations
from cljax.io.formats import FORMATS, check_format

Json = dict[str, Any]

TESTS, LEDGER, MODELS = "tests.npz", "ledger.npz", "models"
_RESULT_KEYS = ("method", "benchmark", "seeds", "config", "domains", "stage_domains", "metrics")
_MATRICES = (
    "accuracy",
    "score",
    "negative_log_likelihood",
    "calibration_error",
    "micro_f1",
    "macro_f1",
)
_REMEDY = "give a run's folder, or a file that Classifier.save or Trained.save wrote"


def read_results(path: Path) -> Json:
    """A finished run's results, from its folder or from the file itself."""
    file = path / "results.json" if path.is_dir() else path
    if not file.exists():
        if (path / "run.json").exists():
            raise InputError(f"{path} is not finished: go on with --resume")
        raise InputError(f"{path} is not a run folder")
    try:
        found = json.loads(file.read_bytes())
        number = found["format"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{file} is damaged ({error}): --resume writes it again") from error
    check_format("results", number, file)
    if missing := [key for key in _RESULT_KEYS if key not in found]:
        raise InputError(f"{file} lacks {', '.join(missing)}, so it is not a run's results")
    if number == 1:
        return found
    try:
        return _with_rows(found, lambda row: [row.get(name) for name in found["domains"]])
    except (AttributeError, TypeError) as error:
        raise InputError(f"{file} is damaged ({error}): --resume writes it again") from error


def write_results(folder: Path, results: Json) -> None:
    """Format 2 lists only the tests that were made, so that a file is linear in the stages."""

    def named(row: list[Any]) -> Json:
        pairs = zip(results["domains"], row, strict=True)
        return {name: value for name, value in pairs if value is not None and not math.isnan(value)}

    if results["config"]["test_on"] == "current":
        stored = {"format": FORMATS["results"], **_with_rows(results, named)}
    else:
        stored = {"format": 1, **results}
    atomic.write_json(folder / "results.json", stored)


def _with_rows(results: Json, changed: Callable[[Any], Any]) -> Json:
    """The results with each row of their matrices changed."""
    found: Json = {
        name: [[*map(changed, rows)] for rows in results[name]]
        for name in _MATRICES
        if name in results
    }
    if "intervals" in results:
        found["intervals"] = [
            {name: [*map(changed, rows)] for name, rows in seed.items()}
            for seed in results["intervals"]
        ]
    return results | found


def own_stages(results: Json) -> int:
    """How many of the stages in some results the run took itself."""
    return len(results["stage_domains"]) - results.get("earlier_stages", 0)


def model_path(folder: Path, seed: int) -> Path:
    """Where a run keeps a seed's model, if that has learnt more than its last checkpoint."""
    return folder / MODELS / f"seed-{seed}.npz"


def header_of_run(results: Json, seed: int) -> Json:
    """The header that a seed's last checkpoint would have as a saved file."""
    if "problem" not in results:
        raise InputError("those results do not say what their model takes: train it again")
    results = migrations.results(results)
    room = {name: results["problem"][name] for name in ("spare_inputs", "spare_outputs")}
    spec = {"method": results["method"], "settings": results["config"], **room}
    before = results.get("parent", {})
    stages = before.get("stages", 0) + own_stages(results)
    spec["stage_count"] = results["problem"].get("stage_count", stages)
    return {
        "spec": spec | {"fitted": results.get("fitted", [])},
        "schema": results["schema"],
        "seed": seed,
        "stages": stages,
        "steps": before.get("steps", 0) + results.get("steps", 0),
        "solved": True,
    }


def read_file(path: Path, *, arrays: bool = True) -> tuple[Json, dict[str, Any]]:
    """A saved file's header and arrays, in today's format. Nothing is unpickled.

    Args:
        arrays: Whether to read the state's arrays too.
    """
    import numpy as np

    if not path.exists():
        raise InputError(f"{path} is not a run folder, nor a file: {_REMEDY}")
    with blaming(path, _REMEDY), path.open("rb") as file, np.lib.npyio.NpzFile(file) as stored:
        if not {"format", "header"} <= stored.keys():
            raise InputError(f"{path} is not a model: {_REMEDY}")
        check_format("model", stored["format"], path)
        found = {name: stored[name] for name in stored if arrays or not name.startswith("state/")}
        return migrations.model(json.loads(found["header"].item()), found)


def write_file(path: Path, header: Json, arrays: dict[str, Any]) -> None:
    write_arrays(path, "model", arrays | {"header": json.dumps(header, default=_as_plain)})


def read_arrays(path: Path, kind: str) -> dict[str, Any]:
    """All of a run folder's file of arrays, of one of `FORMATS`."""
    import numpy as np

    with blaming(path, "restore it"), path.open("rb") as file, np.lib.npyio.NpzFile(file) as stored:
        check_format(kind, stored.get("format"), path)
        return dict(stored)


def write_arrays(path: Path, kind: str, arrays: dict[str, Any]) -> None:
    import numpy as np

    with atomic.writing(path) as file:
        np.savez(file, allow_pickle=False, format=FORMATS[kind], **arrays)


def _as_plain(number: Any) -> Any:
    return number.item()
