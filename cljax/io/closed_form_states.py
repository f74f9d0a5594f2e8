"""Brings the state of a closed-form learner from checkpoint format 2 to today's arrays.

That format kept sums about zero in two folds, with a queue of inputs that had yet to be added, and
put the bias after the inputs. Its random directions and its solution are carried over as they are,
so the model predicts as it did until it next learns.
"""

import math
from collections.abc import Mapping

import numpy as np

Arrays = dict[str, np.ndarray]

_COUNTS = "statistics.counts"
_PARTS = ("features.", "rule.", "statistics.", "solution.")
_STEPS_IN_A_DEVIATION = 32
_PROBES, _WIDEST_COSINE = 256, 2048


def migrated(arrays: Mapping[str, np.ndarray]) -> Arrays:
    """One run's flat arrays in today's format. Any but an old closed-form state is unchanged."""
    prefix = next((name.removesuffix(_COUNTS) for name in arrays if name.endswith(_COUNTS)), None)
    if prefix is None or prefix + "solution.sharpness" not in arrays:
        return dict(arrays)
    old = {name.removeprefix(prefix): a for name, a in arrays.items() if name.startswith(prefix)}
    method, width = _method_of(old), old["statistics.sketches"].shape[2]
    order = np.roll(np.arange(width), 1 if method in ("ncm", "fecam") else 0)
    new = _features(old) | _rule(old, method, width) | _solution(old, method, order)
    new |= _sums(old, new, method, order)
    new["stale"] = old["stale"] | old.get("statistics.queue.sign", np.zeros(1)).any()
    replaced = tuple(prefix + part for part in _PARTS)
    kept = {name: array for name, array in arrays.items() if not name.startswith(replaced)}
    for name, array in new.items():
        kept[prefix + name] = np.asarray(array, np.float32 if array.dtype.kind == "f" else None)
    return kept


def _method_of(old: Arrays) -> str:
    """`acil` and `ranpac_adapted` kept the arrays that `ranpac` did."""
    marks = {
        "solution.head.directions": "ncm",
        "solution.head.whitening": "fecam",
        "features.phase": "klda",
        "features.directions": "ranpac",
    }
    return next((method for name, method in marks.items() if name in old), "slda")


def _features(old: Arrays) -> Arrays:
    new = {name: array for name, array in old.items() if name.startswith("features.")}
    if "features.directions" in old:
        directions = np.roll(old["features.directions"], 1, axis=0)
        new["features.directions"] = directions / np.float32(_STEPS_IN_A_DEVIATION)
    return new | {"features.seed": np.zeros((), np.uint32)}


def _rule(old: Arrays, method: str, width: int) -> Arrays:
    zero = np.zeros(())
    rule = {
        "rule.ridge": zero if method == "ncm" else old["rule.ridge"],
        "rule.balance": old.get("rule.balance", np.ones((), bool)),
        "rule.off_diagonal": old.get("rule.off_diagonal", zero),
        "rule.pooling": old.get("rule.pooling", zero),
    }
    if method in ("ncm", "slda"):
        rule["rule.marks"] = np.zeros(width, bool)
    return rule


def _solution(old: Arrays, method: str, order: np.ndarray) -> Arrays:
    head = {name.removeprefix("solution.head."): array for name, array in old.items()}
    classes, probes = len(old["solution.seen"]), min(len(old["solution.seen"]), _PROBES)
    centre, offset = np.zeros(len(order)), np.zeros(classes)
    if method == "ncm":
        weights = head["directions"][:, order]
    elif method == "fecam":
        weights = head["whitening"][:, order]
    else:
        centre, offset, weights = head["centre"], head["offset"], head["projection"].astype(float)
        if method == "ranpac":
            weights, offset = weights @ head["regression"], offset + head["shares"] * head["scale"]
        weights = (weights * head["scale"]).T
    margins = {name: np.zeros(probes) for name in ("share", "own", "rival", "deviation")}
    margins["scores"] = np.zeros((probes, classes))
    margins["is_other"] = np.zeros((probes, classes), bool)
    solution = {name: old[f"solution.{name}"] for name in ("seen", "ridge", "sharpness")}
    solution |= {"centre": centre, "units": np.ones(len(order))}
    solution |= {"weights": weights, "offset": offset, "updates": np.zeros(())}
    solution |= {f"margins.{name}": array for name, array in margins.items()}
    return {f"solution.{name}": array for name, array in solution.items()}


def _sums(old: Arrays, new: Arrays, method: str, order: np.ndarray) -> Arrays:
    counts = old[_COUNTS].sum(0, np.float64)
    totals = old["statistics.sums.parts"].sum((0, 1), np.float64)
    gram = None if method == "ncm" else _gram(old, len(order))
    if gram is not None and "statistics.queue.sign" in old:
        h, signs = _queued_features(old, new), old["statistics.queue.sign"]
        members = signs * (old["statistics.queue.y"] == np.arange(len(counts))[:, None])
        counts += members.sum(1)
        totals += members @ h
        gram += h.T * signs @ h

    means = totals * (counts > 0)[:, None] / np.maximum(counts, 1)[:, None]
    if gram is None:
        factor = _sketched_factor(old, counts)[:, order]
        scatter = (factor.T @ factor)[None] if len(order) <= _WIDEST_COSINE else None
        squares = (factor**2).sum(0)
    else:
        gram -= totals[:, :, None] * means[:, None] if method == "fecam" else totals.T @ means
        scatter = gram[:, order[:, None], order]
        squares = np.maximum(np.diagonal(scatter, axis1=1, axis2=2).sum(0), 0)
    sums = {"counts": counts, "rows": counts.copy(), "means": means[:, order], "squares": squares}
    sums |= {"scatter": scatter, "distances": np.zeros((len(counts), 4))}
    return {f"sums.{name}": array for name, array in sums.items() if array is not None}


def _gram(old: Arrays, width: int) -> np.ndarray:
    """It was kept as bands of rows that stop at the diagonal."""
    gram = np.zeros((old["statistics.gram.0.parts"].shape[2], width, width))
    for name, band in old.items():
        if name.startswith("statistics.gram."):
            rows, stop = band.shape[-2:]
            gram[:, stop - rows : stop, :stop] = band.sum((0, 1), np.float64)
    return np.tril(gram) + np.tril(gram, -1).mT


def _queued_features(old: Arrays, new: Arrays) -> np.ndarray:
    x, directions = np.float64(old["statistics.queue.x"]), new["features.directions"]
    lifted = np.pad(x, ((0, 0), (1, 0)), constant_values=old["features.bias"])
    projected = lifted / np.maximum(np.linalg.norm(lifted, axis=1), 1e-30)[:, None] @ directions
    scale = math.sqrt(2 / directions.shape[1])
    if "features.phase" in old:
        return scale * np.cos(old["features.frequency"] * projected + old["features.phase"])
    return scale * np.maximum(projected, 0)


def _sketched_factor(old: Arrays, counts: np.ndarray) -> np.ndarray:
    """`ncm` kept no scatter. Its signed sums of one fold give F, where F'F estimates it."""
    held, sketches = old[_COUNTS][1], old["statistics.sketches"]
    means = old["statistics.sums.parts"][:, 1].sum(0, np.float64) / np.maximum(held, 1)[:, None]
    deviations = sketches - old["statistics.signs"][:, :, None] * means[:, None]
    freedom, held_freedom = (np.maximum(each - 1, 0).sum() for each in (counts, held))
    scale = freedom / max(held_freedom, 1) / sketches.shape[1]
    return math.sqrt(scale) * deviations.reshape(-1, sketches.shape[2])
