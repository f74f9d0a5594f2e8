"""The one table that `cljax.train` prints at its end. No figure in it counts a learnt example."""

import math
from collections.abc import Sequence
from statistics import NormalDist
from typing import Any

import numpy as np

from cljax.experiment.results_table import Table, cell, over_seeds, untested

Row = dict[str, str]
"""A row's cells under their headings. A column that no row fills is left out."""

_F1 = {"micro_f1": "Micro-F1", "macro_f1": "Macro-F1"}
_COLUMNS = (
    "Domain",
    "Tested on",
    *_F1.values(),
    "Before",
    "Accuracy",
    "Score",
    "95% interval",
    "Forgetting",
)
_MOST_ROWS = 30
_Z = NormalDist().inv_cdf(0.975)


def closing_table(results: dict[str, Any], counts: Sequence[int]) -> Table:
    """Each domain's last test, all domains together, and the figures of test-then-train.

    Args:
        results: The contents of `results.json`.
        counts: How many examples each domain's last test had.
    """
    tests = _Tests(results, counts)
    rows = [*tests.rows(), *_test_then_train(results)]
    header = [name for name in _COLUMNS if any(row.get(name) for row in rows)]
    cells = [[row.get(name, "") for name in header] for row in rows]
    return Table(header, cells, _caption(results, header))


def wilson_interval(accuracy: float, count: int) -> tuple[float, float]:
    """Wilson's (1927) 95% interval for a share of `count` examples."""
    weight = _Z**2 / count
    centre = accuracy + weight / 2
    half = math.sqrt(weight * accuracy * (1 - accuracy) + weight**2 / 4)
    return max((centre - half) / (1 + weight), 0), min((centre + half) / (1 + weight), 1)


class _Tests:
    """A run's tests on held-out examples."""

    def __init__(self, results: dict[str, Any], counts: Sequence[int]) -> None:
        self.results = results
        self.counts = np.array(counts)
        self.measure = _measure(results)
        self.in_percent = self.measure == "accuracy"
        self.scores = np.array(results[self.measure], float)  # [seed, test, domain]

    def rows(self) -> list[Row]:
        domains, learnt = self.results["domains"], untested(self.results)
        if learnt == domains:
            return []
        trained = {name for stage in self.results["stage_domains"] for name in stage}
        rows, left_out = [], range(_MOST_ROWS // 3, len(domains) - _MOST_ROWS // 3)
        for index, name in enumerate(domains):
            if len(domains) > _MOST_ROWS and index in left_out:
                if index == left_out[0]:
                    rows.append({"Domain": f"({len(left_out):,} more)"})
            elif name in learnt:
                rows.append({"Domain": name, "Tested on": "nothing held out"})
            else:
                rows.append(self._row(name if name in trained else f"{name} (held out)", [index]))
        tested = [index for index, name in enumerate(domains) if name not in learnt]
        if len(tested) > 1:
            rows.append(self._row("all tested" if learnt else "all", tested))
        return rows

    def _row(self, label: str, domains: list[int]) -> Row:
        """The figures over all the test examples of some domains."""
        final = np.average(self._last(self.scores)[:, domains], 1, self.counts[domains])
        if "intervals" in self.results:
            row = self._over_episodes(final, domains)
        else:
            # Rotations and permutations test the same examples again, and those count once.
            split, data = self.results["config"]["test_split"], self.results["config"]["data"]
            distinct = sum(
                each["examples"][split] or each["examples"]["train"] for each in data.values()
            )
            row = over_examples(self.measure, final, min(self.counts[domains].sum(), distinct))
        for name in _F1.keys() & self.results.keys():
            if len(domains) == 1:
                row[_F1[name]] = over_seeds(self._last(self.results[name])[:, domains[0]])
            elif len(domains) == len(self.counts) and name in self.results["metrics"]:
                row[_F1[name]] = over_seeds(self.results["metrics"][name]["per_seed"])
        if "parent" in self.results:
            before = self.scores[:, self.results.get("earlier_stages", 0), domains]
            before = np.average(before, 1, self.counts[domains])
            row["Before"] = over_seeds(before, in_percent=self.in_percent)
        if falls := [fall for fall in map(self._fall, domains) if fall is not None]:
            row["Forgetting"] = over_seeds(np.mean(falls, axis=0), in_percent=self.in_percent)
        return {"Domain": label, **row}

    def _last(self, matrices: Any) -> np.ndarray:
        """Of figures [seed, test, domain], those of each domain's last test."""
        rows = np.isfinite(self.scores[0, ::-1]).argmax(0)
        return np.array(matrices, float)[:, -1 - rows, np.arange(len(rows))]

    def _over_episodes(self, final: np.ndarray, domains: list[int]) -> Row:
        last = self._last([seed[self.measure] for seed in self.results["intervals"]])
        half = np.linalg.norm(last[:, domains], axis=1).mean() / len(domains)
        ends = final.mean() + np.array([-half, half])
        low, high = ends.clip(0, 1) if self.in_percent else ends
        episodes = self.results["config"]["test_episodes"] * len(domains)
        return {
            "Tested on": counted(episodes, "episode"),
            self.measure.capitalize(): over_seeds(final, in_percent=self.in_percent),
            "95% interval": _range(low, high, self.in_percent),
        }

    def _fall(self, domain: int) -> np.ndarray | None:
        """For each seed, how far a domain ended below its best since it was first trained on."""
        name, earlier_stages = self.results["domains"][domain], self.results["stage_domains"][:-1]
        met = [index for index, stage in enumerate(earlier_stages) if name in stage]
        if not met:
            return None
        sign = -1 if self.results.get("score_direction") == "lower" else 1
        scores = sign * self.scores[:, met[0] + 1 :, domain]
        return np.fmax.reduce(scores[:, :-1], axis=1) - scores[:, -1]


def _test_then_train(results: dict[str, Any]) -> list[Row]:
    """The method's figure, and those of two rules that learn nothing."""
    measure = _measure(results)
    labels = {
        "online": f"{results['method']}, test-then-train",
        "last_label": "repeating the last label",
        "majority": "the commonest class so far" if measure == "accuracy" else "the mean so far",
    }
    own_stages = results["stages"][0][results.get("earlier_stages", 0) :]
    count = round(sum(stage.get("online_count", 0) for stage in own_stages))
    rows = []
    for name, label in labels.items():
        if metric := results["metrics"].get(f"{name}_{measure}"):
            row = {"Domain": label, **over_examples(measure, metric["per_seed"], count)}
            if "intervals" in results:  # The queries of one episode are not independent.
                row.pop("95% interval", None)
            rows.append(row)
    return rows


def over_examples(measure: str, per_seed: Any, count: int) -> Row:
    row = {"Tested on": counted(count, "example")}
    if measure == "score":
        return row | {"Score": over_seeds(per_seed, in_percent=False)}
    interval = _range(*wilson_interval(np.mean(per_seed), count), in_percent=True)
    return row | {"Accuracy": over_seeds(per_seed), "95% interval": interval}


def _caption(results: dict[str, Any], header: Sequence[str]) -> str:
    sentences = []
    if untested(results) == results["domains"]:
        sentences.append(f"Nothing was held out, so the final model has no {_measure(results)}.")
    if results["config"].get("test_on") == "current":
        sentences.append("Each domain was tested just after its own stage, so no forgetting shows.")
    if "Accuracy" in header:
        sentences.append("Figures are in percent.")
    if "Micro-F1" in header:
        sentences.append("The accuracy counts an example only if all its labels are right.")
    if "Score" in header:
        name = results["score_name"].replace("_", " ")
        sentences.append(f"The score is the {name}; {results['score_direction']} is better.")
    if header and len(results["seeds"]) > 1:
        sentences.append(f"± is the standard deviation over {len(results['seeds'])} seeds.")
    if "components" in results:
        sentences.append(f"Components open: {', '.join(map(str, results['components']))}.")
    return " ".join(sentences)


def _measure(results: dict[str, Any]) -> str:
    return "score" if "score" in results else "accuracy"


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def _range(low: float, high: float, in_percent: bool) -> str:
    if math.isnan(low):
        return ""
    return f"{cell(low, in_percent=in_percent)} to {cell(high, in_percent=in_percent)}"
