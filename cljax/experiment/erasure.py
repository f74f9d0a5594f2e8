"""`--from MODEL --subtract FILE` with no `--data`: a run folder whose model has only unlearnt."""

from pathlib import Path
from typing import Any

from cljax.engine.history import F1, Record
from cljax.experiment import continuation, results
from cljax.experiment.config import Config, Options
from cljax.experiment.console import Console
from cljax.experiment.store import folder, serving
from cljax.io import stored_models
from cljax.io.checkpoints import Checkpoints
from cljax.model import storage
from cljax.model.kept_tests import KeptTests

_HISTORY = ("domains", "stage_domains", "untested", "tested_on")
_HISTORY_BY_SEED = ("stages", "accuracy", "negative_log_likelihood", "calibration_error")


def erase(config: Config, options: Options, console: Console, path: Path) -> None:
    """Nothing is trained or tested, so the results hold only the history of the earlier runs."""
    models, tests = continuation.parents(config, options, console)
    first = models[config.seeds[0]]
    schema = results.stored_schema(first.schema)
    found: dict[str, Any] = {
        "method": config.method,
        "benchmark": config.benchmark,
        "seeds": config.seeds,
        "config": {"budget": config.budget, **config.settings, "data": {}},
        "sources": config.sources,
        "problem": results.problem_of(first.spec, first.schema),
        "parent": config.parent | {"stages": first.stages, "steps": first.steps},
        "fitted": config.fitted,
        "versions": results.versions(),
        "metrics": {},
        **schema,
        **_history(Path(config.parent["run"]), config.seeds),
    }
    with folder.locked(path):
        folder.claim(path, config, {}, options.resume, console.warn, schema)
        saver = Checkpoints(path / "checkpoints", console.warn)
        states = {f"seed-{s}": (Record(), storage.state_arrays(m)) for s, m in models.items()}
        saver.save(states, {})
        saver.wait()
        serving.write_tests(path, tests if config.settings["keep_tests"] else KeptTests())
        withheld = dict.fromkeys(config.seeds if config.sums else (), tests)
        serving.write(path, found, withheld, first.ledger)
        stored_models.write_results(path, found)
    console.say(f"wrote the model in {path}. {config.parent['run']} still knows those examples")


def _history(parent: Path, seeds: list[int]) -> dict[str, Any]:
    if not parent.is_dir():
        return {"domains": [], "stage_domains": [], "earlier_stages": 0}
    before = stored_models.read_results(parent)
    found = {name: before[name] for name in _HISTORY if name in before}
    for name in before.keys() & {*_HISTORY_BY_SEED, *F1}:
        found[name] = [before[name][before["seeds"].index(seed)] for seed in seeds]
    return found | {"earlier_stages": len(before["stage_domains"])}
