"""The contents of `results.json`."""

import importlib.metadata
import math
import platform
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import cljax
from cljax import frozen, metrics
from cljax.data import Schema, Stream, prequential
from cljax.engine.evaluation import RISK_EDGES
from cljax.engine.history import F1, Record
from cljax.engine.sizes import state_shapes
from cljax.experiment.config import Config
from cljax.model.building import outputs_of, run_of, score_of
from cljax.model.spec import Spec
from cljax.model.staging import schema_of
from cljax.types import Score
from cljax.uncertainty import calibration_error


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
        "learning_accuracy": metrics.learning_accuracy(accuracy, trained),
        "forgetting": metrics.forgetting(accuracy, trained),
        "backward_transfer": metrics.backward_transfer(accuracy, trained),
        "forward_transfer": metrics.forward_transfer(accuracy, trained),
        "average_incremental_accuracy": metrics.average_incremental_accuracy(
            accuracy, trained, sizes
        ),
    }


def metrics_of(record: Record, stream: Stream, score: Score | None = None) -> dict[str, float]:
    """A run's metrics. If it was tested only at its end, those that need more rows are NaN."""
    scores = np.full((len(stream.stages) + 1, len(stream.tests)), np.nan)
    scores[-len(record.tests) :] = record.matrix(stream)
    measure, sign = record.measures[0], -1 if score and not score.higher_is_better else 1
    found = _matrix_metrics(scores, stream.trained, record, stream, sign)
    if record.checks:
        found[f"anytime_{measure}"] = float(np.mean([c["overall"] for c in record.checks]))
    if record.online is not None:
        found[f"online_{measure}"] = record.online
    if "memorisation" in record.stages[-1]:
        found["memorisation"] = record.stages[-1]["memorisation"]
    return found | (_of_last_test(record, stream) if _ends_on_all(stream) else {})


def _ends_on_all(stream: Stream) -> bool:
    """Whether the final model is tested on every domain."""
    return len(stream.tested(len(stream.stages))) == len(stream.tests)


def _of_last_test(record: Record, stream: Stream) -> dict[str, float]:
    last, found = record.tests[-1], {}
    if all("correct_in_task" in test for test in last) and not all(
        t.own.all() for t in stream.tests if t.own is not None
    ):
        found["task_incremental_accuracy"] = float(
            np.mean([t["correct_in_task"] / t["count"] for t in last])
        )
    for name in record.measures[1:]:
        found[name] = float(record.latest(name).mean())
    if "labels" in last[0]:  # Over all examples, since small domains lack many labels.
        pooled = np.sum([test["labels"] for test in last], axis=0)
        found |= {name: float(function(pooled)) for name, function in F1.items()}
    if "bins" in last[0]:
        pooled = np.sum([test["bins"] for test in last], axis=0)
        found["example_calibration_error"] = float(calibration_error(pooled))
    return found


def _matrix_metrics(
    scores: np.ndarray, trained: np.ndarray, record: Record, stream: Stream, sign: int
) -> dict[str, float]:
    """With a `sign` of -1, a lower score is better. Positive transfer is always a gain."""
    accuracy = sign * scores
    sizes = np.array([test["count"] for test in record.last_totals(stream)])
    with jax.debug_nans(False):  # A metric that is undefined is NaN on purpose.
        found = {n: float(v) for n, v in _final_metrics(accuracy, trained, sizes).items()}
        if record.checks:
            checks = sign * np.array([check["scores"] for check in record.checks], float)
            earlier = len(trained) - len(record.stages)  # Those of the runs before this one.
            stages = np.array([earlier + check["stage"] for check in record.checks])
            for metric in (metrics.minimum_accuracy, metrics.stability_gap):
                found[metric.__name__] = float(
                    jax.jit(metric)(accuracy, trained, sizes, checks, stages)
                )
    if trained.any(0).all():
        del found["target_accuracy"]
    return {
        name.replace("accuracy", record.measures[0]): value * (sign if "accuracy" in name else 1)
        for name, value in found.items()
        if stream.test_on == "all" or not math.isnan(value)
    }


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
    found: dict[str, Any] = {name: record.matrix(stream, name) for name in record.measures}
    last, domains = record.last_totals(stream), range(len(stream.tests))
    if stream.episodic:
        rows = [
            [row.get(d, {}).get("intervals", {}) for d in domains]
            for row in record.by_domain(stream)
        ]
        found["intervals"] = {
            name: [[test.get(name) for test in row] for row in rows] for name in record.measures
        }
    if all("correct_by_place" in test for test in last):
        places = [np.array(test["correct_by_place"]) / test["count"] for test in last]
        found["accuracy_by_place"] = [(len(each) * each).tolist() for each in places]
    if record.checks:
        found["checks"] = record.checks
    if "components" in record.stages[-1]:
        found["components"] = record.stages[-1]["components"]
        found["component_weights"] = [[w / test["count"] for w in test["weights"]] for test in last]
        found["episodes_led"] = [test.get("led") for test in last]
    if "episodes" in record.stages[-1]:
        found["episodes_routed"] = _episodes_routed(record.stages)
    return found


def stored_schema(schema: Schema) -> dict[str, Any]:
    """The key "schema" of a run's files, and "encoder" if there is one."""
    return {"schema": schema.to_json()} | ({"encoder": schema.encoder} if schema.encoder else {})


def problem_of(config: Spec, schema: Schema) -> dict[str, Any]:
    """A summary of what the model takes and gives."""
    found = {name: getattr(schema, name) for name in ("shape", "dtype", "regression", "running")}
    found["columns"] = schema.feature_names
    found["class_names"] = schema.class_names if config.family == "stream" else ()
    for name, units in (("input_scaling", schema.units), ("target_scaling", schema.target_units)):
        is_scaled = not schema.running and (units.centre.any() or (units.scale != 1).any())
        found[name] = [units.centre.tolist(), units.scale.tolist()] if is_scaled else None
    return found | config.room | {"outputs": outputs_of(config, schema)}


def results_of(config: Config, stream: Stream, records: Sequence[Record]) -> dict[str, Any]:
    schema = schema_of(stream.numbering.datasets[0])
    score = score_of(config, schema)
    config = config.with_stages(config.parent.get("stages", 0) + len(stream.stages))
    references = _references(stream, score) if config.ordered else {}
    by_seed = [metrics_of(record, stream, score) | references for record in records]
    results = {
        "method": config.method,
        "benchmark": config.benchmark,
        "seeds": config.seeds,
        "config": {"budget": config.budget, **config.settings, "data": data_of(stream)},
        "sources": config.sources,
        "problem": problem_of(config, schema),
        **stored_schema(schema),
        "versions": versions(),
        "devices": [device.device_kind for device in jax.devices()],
        "domains": list(stream.domains),
        "stage_domains": [list(stage.domains) for stage in stream.stages],
        "metrics": {name: summary([seed[name] for seed in by_seed]) for name in by_seed[0]},
        "stages": [record.stages for record in records],
    }
    results |= {"steps": stream.starts[-1], "fitted": config.fitted}
    if config.parent:
        results["parent"] = {name: v for name, v in config.parent.items() if name != "problem"}
    untested = [domain.name for domain in stream.numbering.domains if domain.is_untested]
    if untested and config.settings["test_split"] == "test":
        results |= {"tested_on": "train", "untested": untested}
    may_freeze = config.code or config.general("lora_rank")
    if may_freeze and (origins := frozen.origins(state_shapes(run_of(config, stream, 0), 0))):
        results["frozen"] = [
            {n: getattr(o, n) for n in ("name", "revision", "sha256")} for o in origins
        ]
    if score:
        direction = "higher" if score.higher_is_better else "lower"
        results |= {"score_name": score.name, "score_direction": direction}
    for name, total in (("calibration_bins", "bins"), ("risk_counts", "risks")):
        if _ends_on_all(stream) and all(total in record.tests[-1][0] for record in records):
            results[name] = [[test[total] for test in record.tests[-1]] for record in records]
    if "risk_counts" in results:
        results["risk_edges"] = RISK_EDGES.tolist()
    tables = [tables_of(record, stream) for record in records]
    return results | {name: [seed[name] for seed in tables] for name in tables[0]}


def with_history(
    results: dict[str, Any], parent: dict[str, Any], records: Sequence[Record], stream: Stream
) -> dict[str, Any]:
    """Results that begin with the stages of earlier runs, as if all had been one run.

    A row from before a domain arrived has NaN for it.
    """
    seeds = [parent["seeds"].index(seed) for seed in results["seeds"]]
    columns = [(*parent["domains"], name).index(name) for name in results["domains"]]

    def joined(earlier: Any, own: Any) -> list[Any]:
        rows, own = np.array(earlier, float), np.array(own, float)
        rows = np.pad(rows, ((0, 0), (0, 1)), constant_values=np.nan)[:, columns]
        if parent["config"]["test_split"] != "test":  # Those figures are of other examples.
            rows[:] = np.nan
        rows[-1] = np.where(np.isnan(rows[-1]), own[0], rows[-1])
        return [*rows.tolist(), *own[1:].tolist()]

    stages, measures = parent["stage_domains"] + results["stage_domains"], records[0].measures
    found: dict[str, Any] = results | {
        "stage_domains": stages,
        "earlier_stages": len(parent["stage_domains"]),
    }
    found["stages"] = [
        parent["stages"][s] + own for s, own in zip(seeds, results["stages"], strict=True)
    ]
    for name in measures:
        found[name] = [
            joined(parent[name][s], own) for s, own in zip(seeds, results[name], strict=True)
        ]
    if "intervals" in results:
        found["intervals"] = [
            {name: joined(parent["intervals"][seed][name], own[name]) for name in own}
            for seed, own in zip(seeds, results["intervals"], strict=True)
        ]
    if "episodes_routed" in results:
        found["episodes_routed"] = list(map(_episodes_routed, found["stages"]))
    trained = np.array([np.isin(stream.domains, stage) for stage in stages])
    sign = -1 if results.get("score_direction") == "lower" else 1
    by_seed = [
        _matrix_metrics(np.array(scores), trained, record, stream, sign)
        for scores, record in zip(found[measures[0]], records, strict=True)
    ]
    own = _matrix_metrics(
        np.array(results[measures[0]][0]), stream.trained, records[0], stream, sign
    )
    others = {n: v for n, v in results["metrics"].items() if n not in own}
    found["metrics"] = others | {n: summary([seed[n] for seed in by_seed]) for n in by_seed[0]}
    return found


def _episodes_routed(stages: Sequence[dict[str, Any]]) -> list[Any]:
    return np.diff([stage["episodes"] for stage in stages], axis=0, prepend=0).tolist()
