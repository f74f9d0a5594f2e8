"""A finished run's folder, opened again: its settings, its schema, its states and its tests."""

import hashlib
import os
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from cljax.checks import InputError
from cljax.data import Domain
from cljax.experiment import build_data, build_encoder, build_learner
from cljax.experiment.config import Config
from cljax.experiment.problem import Problem
from cljax.experiment.store import checkpoints, folder, kept_tests
from cljax.experiment.stored_settings import check_trusted, request_after, stored_config
from cljax.types import State


@dataclass(frozen=True, kw_only=True)
class Reopened:
    """Nothing here changes the folder."""

    path: Path
    results: dict[str, Any]
    config: Config
    problem: Problem

    @property
    def as_parent(self) -> dict[str, Any]:
        """What a run that goes on from this one holds in `Config.parent`."""
        earlier = self.results.get("parent", {})
        return {
            "run": str(self.path),
            "sha256": hashlib.sha256((self.path / "results.json").read_bytes()).hexdigest(),
            "stages": earlier.get("stages", 0) + folder.own_stages(self.results),
            "steps": earlier.get("steps", 0) + self.results.get("steps", 0),
            "problem": self.problem.to_json()["problem"],
        }

    def state(self, seed: int, config: Config | None = None) -> State:
        """A seed's final state, with no frozen weights, as the learner of `config` takes it."""
        if seed not in self.config.seeds:
            raise InputError(f"{self.path} has the seeds {self.config.seeds}, not {seed}")
        template = build_learner.state_template(config or self.config, self.problem)
        place = self.path / "checkpoints" / f"seed-{seed}"
        arrays = checkpoints.final(place, folder.own_stages(self.results))
        try:
            return checkpoints.filled(template, arrays)
        except InputError as error:
            if config is None:
                raise
            raise reshaped(self.config, config) from error

    def tests(self, data_dir: str | None, warn: Callable[[str], None]) -> list[Domain]:
        """Its domains' held-out examples. A named benchmark's are read again."""
        config, kept = self.config, self.path / folder.TESTS
        if kept.exists():
            return kept_tests.read(kept, self.problem.schema.regression)
        cause = "it kept no test examples"
        if not (config.sources or build_data.varies_by_seed(config)):
            try:
                datasets = build_data.datasets_of(config, data_dir)
                return kept_tests.of_stream(build_data.stream_of(config, datasets, config.seeds[0]))
            except InputError as error:
                cause = str(error)
        warn(f"what {self.path} learnt is not tested, so forgetting will not show: {cause}")
        return []


def reopened(
    path: str | os.PathLike[str], *, allow_import: bool, encoder: str | None = None
) -> Reopened:
    """Opens a finished run. `cljax.load_run` describes the arguments."""
    path = Path(path).expanduser().resolve()
    if path.is_file():
        raise InputError(f"{path} is a file: give the run's folder")
    found = folder.read_results(path)
    check_trusted(path, found["method"], found["config"], allow_import)
    config = stored_config(folder.request_of(found))
    if "problem" in found:
        problem = Problem.from_results(config, found)
    else:  # Results without it come from a named benchmark, whose data can tell.
        stream = build_data.stream_of(config, build_data.datasets_of(config, None), 0)
        problem = Problem.of(config, stream)
    if encoder and encoder != config.general("encoder"):
        if not problem.schema.encoder:
            raise InputError(f"{path} was trained with no encoder, so it takes none")
        schema = replace(
            problem.schema, encoder=build_encoder.moved(problem.schema.encoder, encoder)
        )
        config, problem = (
            config.with_settings({"encoder": encoder}),
            replace(problem, schema=schema),
        )
    return Reopened(path=path, results=found, config=config, problem=problem)


def reshaped(earlier: Config, later: Config) -> InputError:
    """The error for settings under which an earlier state does not fit."""
    changed = [
        name
        for name, value in request_after(asdict(earlier))["settings"].items()
        if value is not None and value != later.settings.get(name, value)
    ]
    return InputError(f"changing {', '.join(changed)} changes the shape of the run's state")
