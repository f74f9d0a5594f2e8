"""The contents of `results.json`."""

import importlib.metadata
import platform
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import cljax
from cljax import frozen, metrics
from cljax.data import Stream, prequential
from cljax.engine.evaluation import RISK_EDGES
from cljax.engine.history import Record
from cljax.engine.sizes import state_shapes
from cljax.experiment.build_learner import run_of, score_of
from cljax.experiment.config import Config
from cljax.experiment.problem import Problem
from cljax.types import Score

FORMAT = 1


def versions() -> dict[str, str]:
    found = {name: importlib.metadata.version(name) for name in ("jax", "flax", "optax", "numpy")}
    return {"cljax": cljax.__version__, "python": platform.python_version(), **found}


def data_of(stream: Stream) -> dict[str, Any]:
    """Each data set's size and hash, and the classes of its splits where those differ."""
    found = {}
    for data in stream.numbering.datasets:
        splits = {
            name: np.unique(data.y[data.split == index]).tolist()
            for index, name in enumerate(("train", "val", "test"))
        }
        by_class = splits["train"] != splits["test"]
        found[data.name] = data.summary | ({"classes": splits} if by_class else {})
    return found


def summary(per_seed: Sequence[float]) -> dict[str, Any]:
    """The mean and the sample standard deviation. What is undefined is NaN here, null in JSON."""
    std = float(np.std(per_seed, ddof=1)) if len(per_seed) > 1 else float("nan")
    return {"mean": float(np.mean(per_seed)), "std": std, "per_seed": list(per_seed)}


@jax.jit
def _final_metrics(accuracy: Any, trained: Any, sizes: Any) -> dict[str, Any]:
    return {
        "average_accuracy": metrics.average_accuracy(accuracy),
        "example_accuracy": metrics.example_accuracy(accuracy, sizes),
        "worst_accuracy": metrics.worst_accuracy(accuracy),
        "target_accuracy": metrics.target_accuracy(accuracy, trained),
        "forgetting": metrics.forgetting(accuracy, trained),
        "backward_transfer": metrics.backward_transfer(accuracy, trained),
        "forward_transfer": metrics.forward_transfer(accuracy, trained),
    }


def metrics_of(record: Record, stream: Stream, score: Score | None = None) -> dict[str, float]:
    """A run's metrics. If it was tested only at its end, those that need more rows are NaN."""
    accuracy = np.full((len(stream.stages) + 1, len(stream.tests)), np.nan)
    sign = -1 if score and not score.higher_is_better else 1
    accuracy[-len(record.tests) :] = sign * record.scores
    sizes = np.array([test["count"] for test in record.tests[-1]])
    with jax.debug_nans(False):  # A metric that is undefined is NaN on purpose.
        found = {n: float(v) for n, v in _final_metrics(accuracy, stream.trained, sizes).items()}
    seen = np.cumsum(stream.trained, axis=0) > 0
    found["average_incremental_accuracy"] = float(
        np.mean((accuracy[1:] * seen) @ sizes / (seen @ sizes))
    )
    if record.checks:
        found["anytime_accuracy"] = sign * float(np.mean([c["overall"] for c in record.checks]))
    last = record.tests[-1]
    if all("correct_in_task" in test for test in last) and not all(
        t.own.all() for t in stream.tests if t.own is not None
    ):
        found["task_incremental_accuracy"] = float(
            np.mean([t["correct_in_task"] / t["count"] for t in last])
        )
    if stream.trained.any(0).all():
        del found["target_accuracy"]
    if record.online is not None:
        found["online_accuracy"] = sign * record.online
    if score:  # Forgetting and transfer keep their meanings: positive transfer is always a gain.
        found = {
            name.replace("accuracy", "score"): value * (sign if "accuracy" in name else 1)
            for name, value in found.items()
        }
    for name in record.measures[1:]:
        found[name] = float(record.latest(name).mean())
    if "memorisation" in record.stages[-1]:
        found["memorisation"] = record.stages[-1]["memorisation"]
    return found


def _references(stream: Stream, score: Score | None) -> dict[str, float]:
    """What repeating the last label, and giving the commonest so far, score on a stream."""
    y, rules = prequential.references(stream)
    if score is None:
        return {f"{name}_accuracy": float(np.mean(found == y)) for name, found in rules.items()}
    scores = {
        name: score.function(jnp.asarray(found, y.dtype), jnp.asarray(y))
        for name, found in rules.items()
    }
    return {f"{name}_score": float(np.mean(each)) for name, each in scores.items()}


def tables_of(record: Record, stream: Stream) -> dict[str, Any]:
    """A run's findings for each domain."""
    found: dict[str, Any] = {name: record.matrix(name).tolist() for name in record.measures}
    last = record.tests[-1]
    if stream.episodic:
        found["intervals"] = {
            name: [[test.get("intervals", {}).get(name) for test in row] for row in record.tests]
            for name in record.measures
        }
    if record.checks:
        found["checks"] = record.checks
    if "components" in record.stages[-1]:
        found["components"] = record.stages[-1]["components"]
        found["component_weights"] = [[w / test["count"] for w in test["weights"]] for test in last]
        found["episodes_led"] = [test.get("led") for test in last]
    if "episodes" in record.stages[-1]:
        so_far = [stage["episodes"] for stage in record.stages]
        found["episodes_routed"] = np.diff(so_far, axis=0, prepend=0).tolist()
    return found


def results_of(config: Config, stream: Stream, records: Sequence[Record]) -> dict[str, Any]:
    problem = Problem.of(config, stream)
    score = score_of(config, problem)
    references = _references(stream, score) if config.ordered else {}
    by_seed = [metrics_of(record, stream, score) | references for record in records]
    results = {
        "format": FORMAT,
        "method": config.method,
        "benchmark": config.benchmark,
        "seeds": config.seeds,
        "config": {"budget": config.budget, **config.settings, "data": data_of(stream)},
        "sources": config.sources,
        **problem.to_json(),
        "versions": versions(),
        "devices": [device.device_kind for device in jax.devices()],
        "domains": list(stream.domains),
        "stage_domains": [list(stage.domains) for stage in stream.stages],
        "metrics": {name: summary([seed[name] for seed in by_seed]) for name in by_seed[0]},
        "stages": [record.stages for record in records],
    }
    if config.ordered and not stream.numbering.datasets[0].split.any():
        results["tested_on"] = "train"
    if origins := frozen.origins(state_shapes(run_of(config, stream, 0), 0)):
        results["frozen"] = [
            {n: getattr(o, n) for n in ("name", "revision", "sha256")} for o in origins
        ]
    if score:
        direction = "higher" if score.higher_is_better else "lower"
        results |= {"score_name": score.name, "score_direction": direction}
    for name, total in (("calibration_bins", "bins"), ("risk_counts", "risks")):
        if all(total in record.tests[-1][0] for record in records):
            results[name] = [[test[total] for test in record.tests[-1]] for record in records]
    if "risk_counts" in results:
        results["risk_edges"] = RISK_EDGES.tolist()
    tables = [tables_of(record, stream) for record in records]
    return results | {name: [seed[name] for seed in tables] for name in tables[0]}
