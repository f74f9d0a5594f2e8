"""Opens a MODEL, which is a saved file or a finished run's folder, as a `Trained`."""

import functools
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from cljax.checks import InputError
from cljax.io import checkpoints, stored_models
from cljax.io.stored_models import Json
from cljax.model import storage
from cljax.model.kept_tests import KeptTests
from cljax.model.trained import Trained


def load(
    path: str | os.PathLike[str],
    *,
    seed: int | None = None,
    allow_import: bool = False,
    encoder: Any = None,
) -> tuple[Trained, Json]:
    """The model and its header. `cljax.load_run` describes the arguments."""
    path = Path(path).expanduser().resolve()
    options: dict[str, Any] = {"allow_import": allow_import, "encoder": encoder}
    if not path.is_dir():
        model, header = _of_file(path, **options)
        _require_seed(path, seed, [model.seed])
        return model, header
    results = stored_models.read_results(path)
    seed = _require_seed(path, seed, results["seeds"])
    last = functools.cache(lambda: of_checkpoint(path, results, seed, **options))
    saved = stored_models.model_path(path, seed)
    model = _of_file(saved, **options)[0] if saved.exists() else last()
    if not (path / stored_models.TESTS).exists():
        return model, {}
    learnt = [name for stage in results["stage_domains"] for name in stage]
    tests = KeptTests.read(path / stored_models.TESTS, learnt)
    return replace(model, tested=lambda: (last(), tests)), {}


def of_checkpoint(folder: Path, results: Json, seed: int, **options: Any) -> Trained:
    """A seed's model as its run ended."""
    header = stored_models.header_of_run(results, seed)
    place = folder / "checkpoints" / f"seed-{seed}"
    arrays = checkpoints.final(place, stored_models.own_stages(results))
    if (path := folder / stored_models.LEDGER).exists():
        arrays = arrays | stored_models.read_arrays(path, "ledger")
    return Trained(**storage.put_together(folder, header, arrays, **options))


def _of_file(path: Path, **options: Any) -> tuple[Trained, Json]:
    header, arrays = stored_models.read_file(path)
    return Trained(**storage.put_together(path, header, arrays, **options)), header


def _require_seed(path: Path, seed: int | None, seeds: list[int]) -> int:
    if seed is not None and seed not in seeds:
        raise InputError(f"{path} has the seeds {seeds}, not {seed}")
    return seeds[0] if seed is None else seed
