"""A report's figures. Each docstring is its caption; one that no run has data for gives None."""

from collections.abc import Callable, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.ticker import MaxNLocator

from cljax.experiment.plots import (
    MOST_MARKED,
    as_text,
    band,
    by_stage,
    curves_by_stage,
    scores_of,
    with_legend,
)
from cljax.experiment.results_table import untested
from cljax.studies.finished import Finished

Runs = Sequence[Finished]

_POINTS = 100
_MOST_TICKS = 14
_LONGEST_TICK = 24
_EXPERT_COLOURS = (
    *matplotlib.colormaps["Blues"](np.linspace(0.2, 0.9, 5)),
    *matplotlib.colormaps["Oranges"]([0.7, 0.3]),
    *matplotlib.colormaps["Greens"]([0.7, 0.3]),
)
"""One hue for each kind, in the order of their names. The quicker an expert, the darker."""


def accuracy_matrix(runs: Runs) -> Figure | None:
    """Each domain's test result after each stage, over seeds. A box marks training on it."""
    runs = [run for _, run in _tested(runs) if run.test_on != "current"]
    if not runs:
        return None
    means = [scores_of(run.results)[0].mean(0) for run in runs]
    limits = {"vmin": min(map(np.nanmin, means)), "vmax": max(map(np.nanmax, means))}
    figure, panels = _panels(len(runs), 4.0, 3.8, columns=3)
    for run, mean, axes in zip(runs, means, panels, strict=True):
        image = axes.imshow(mean, aspect="auto", **limits)
        names = run.results["domains"]
        ticks = range(0, len(names), -(-len(names) // _MOST_TICKS))
        labels = [as_text(names[tick], _LONGEST_TICK) for tick in ticks]
        axes.set_xticks(ticks, labels, rotation=45, ha="right", fontsize="x-small")
        axes.yaxis.set_major_locator(MaxNLocator(integer=True))
        axes.set(title=as_text(run.name), ylabel="stages finished")
        for stage, domain in np.argwhere(run.trained) if len(names) <= MOST_MARKED else ():
            corner = domain - 0.5, stage + 0.5
            axes.add_patch(Rectangle(corner, 1, 1, fill=False, color="tomato"))
        for (row, column), value in np.ndenumerate(mean) if max(mean.shape) <= 8 else ():
            colour = "black" if image.norm(value) > 0.6 else "white"
            digits = ".1f" if run.measure == "accuracy" else ".3g"
            text = "" if np.isnan(value) else format(value, digits)
            axes.text(column, row, text, ha="center", va="center", size=7, color=colour)
    figure.colorbar(image, ax=panels, label=scores_of(runs[0].results)[1])
    return figure


def learning_curves(runs: Runs) -> Figure | None:
    """The mean over the domains, and each method's own loss. Bands are one standard deviation.

    Where stages bring new classes, or a run goes on from another, the mean is over the test
    examples of the stages so far. Under --test-on, it is over the domains that were tested. A run
    that has one stage, beside longer ones, is a dashed line. A method whose steps take no gradient
    has no loss.
    """
    curves = {index: curve for index, run in enumerate(runs) if (curve := _loss_curve(run))}
    tested = _tested(runs)
    if not (tested or curves):
        return None
    figure, panels = _panels(2 if tested and curves else 1, 4.8, 3.6)
    tests, losses = panels[0], panels[-1]
    for index, run in tested:
        scores, unit = scores_of(run.results)
        weights = np.ones(scores.shape)
        if run.brings_classes or "earlier_stages" in run.results:
            sizes = np.sum(run.results.get("risk_counts", weights[:, 0, :, None]), 2)
            weights = np.pad(run.trained.cumsum(0) > 0, ((1, 0), (0, 0))) * sizes[:, None]
        weights = weights * np.isfinite(scores)
        rows = np.flatnonzero(weights[0].any(1))
        means = np.where(weights > 0, scores * weights, 0).sum(2)[:, rows] / weights.sum(2)[:, rows]
        if len(run.trained) == 1 < (longest := max(len(other.trained) for other in runs)):
            band(tests, np.array([1, longest]), means[:, [-1, -1]], _colour(index), run.name, "--")
        else:
            band(tests, rows, means, _colour(index), run.name, _line(run))
        tests.set(xlabel="stages finished", ylabel=unit)
    tests.xaxis.set_major_locator(MaxNLocator(integer=True))
    for index, (steps, *values) in curves.items():
        label = runs[index].name if untested(runs[index].results) else ""
        band(losses, steps, np.array(values), _colour(index), label)
        losses.set(xlabel="step", ylabel="training loss")
    return with_legend(figure)


def anytime(runs: Runs) -> Figure | None:
    """The tests within stages, on the domains so far. A dip after a boundary is a stability gap."""
    figure, (axes,) = _panels(1, 8.0, 3.6)
    for index, run in _tested(runs):
        if checks := run.results.get("checks"):
            length, scale = min(map(len, checks)), 100 if run.measure == "accuracy" else 1
            values = np.array([[check["overall"] for check in own[:length]] for own in checks])
            steps = _column(checks[0][:length], "step")
            band(axes, steps, scale * values, _colour(index), run.name)
    axes.set(xlabel="step", ylabel=scores_of(runs[0].results)[1])
    return with_legend(figure) if axes.lines else None


def forgetting(runs: Runs) -> Figure | None:
    """How far the earlier stages' domains have fallen from their best."""
    figure, (axes,) = _panels(1, 6.4, 3.6)
    for index, run in _tested(runs):
        sign = -1 if run.results.get("score_direction") == "lower" else 1
        scores = sign * scores_of(run.results)[0][:, 1:]
        seen = run.trained.cumsum(0) > 0
        peaks = np.maximum.accumulate(np.where(seen, scores, -np.inf), axis=1)
        if len(seen) > 1 and run.test_on != "current":
            falls = np.mean(peaks[:, :-1] - scores[:, 1:], axis=2, where=seen[:-1])
            band(axes, np.arange(2, len(seen) + 1), falls, _colour(index), run.name, _line(run))
    axes.set(xlabel="stages finished", ylabel=f"fall in {scores_of(runs[0].results)[1]}")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return with_legend(figure) if axes.lines else None


def plasticity(runs: Runs) -> Figure | None:
    """Whether the network can still learn, stage by stage. Bands are one standard deviation."""
    measured = [run for run in runs if run.results["config"].get("measure_plasticity")]
    return (
        curves_by_stage({run.name: by_stage(run.results) for run in measured}) if measured else None
    )


def risks(runs: Runs) -> Figure | None:
    """The final test losses of single examples, over all domains and seeds."""
    figure, (shares, tails) = _panels(2, 4.8, 3.6)
    for index, run in _tested(runs):
        if "risk_counts" in run.results:
            counts = np.sum(run.results["risk_counts"], (0, 1))
            edges = np.array(run.results["risk_edges"])
            share, ratio = 100 * counts / counts.sum(), edges[1] / edges[0]
            outer = [edges[0] / ratio, *edges, edges[-1] * ratio]
            shares.stairs(
                share, outer, color=_colour(index), label=as_text(run.name), linewidth=1.5
            )
            above = share[::-1].cumsum()[::-1][1:]
            tails.plot(edges[above > 0], above[above > 0], color=_colour(index))
    shares.set(xscale="log", xlabel="loss (nats); the outer bins are open", ylabel="examples (%)")
    if not tails.lines:
        return None
    tails.set(xscale="log", yscale="log", xlabel="loss (nats)", ylabel="examples above it (%)")
    return with_legend(figure)


def responsibilities(runs: Runs) -> Figure | None:
    """Each component's share of the training episodes, in the first seed. Lines part the stages."""
    logged = [
        (run, run.steps(next(iter(run.repeats)))) for run in runs if "components" in run.results
    ]
    logged = [(run, rows) for run, rows in logged if rows and "responsibilities/0" in rows[0]]
    if not logged:
        return None
    figure, panels = _panels(len(logged), 9.0, 2.4, columns=1)
    for (run, rows), axes in zip(logged, panels, strict=True):
        names = [name for name in rows[0] if name.startswith("responsibilities/")]
        steps, *shares = _binned(
            [_column(rows, n) for n in ("step", *names)], len(rows), 3 * _POINTS
        )
        labels = [
            f"component {k + 1}" if share.any() else "_closed" for k, share in enumerate(shares)
        ]
        axes.stackplot(steps, shares, labels=labels, step="mid", colors=[*map(_colour, range(20))])
        for boundary in np.flatnonzero(np.diff(_column(rows, "stage"))):
            axes.axvline(rows[boundary]["step"] + 0.5, color="black", linewidth=0.8)
        axes.set(title=as_text(run.name), xlabel="step", ylabel="share", ylim=(0, 1))
        axes.margins(x=0)
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize="small")
    return figure


def experts(runs: Runs) -> Figure | None:
    """The weight of each of `drift`'s experts along the stream, in the first seed.

    The line is the accuracy of test-then-train. Where the stream changes, that dips, and weight
    moves to the experts with high rates and short memories.
    """
    logged = [(r, r.steps(next(iter(r.repeats)))) for r in runs if r.results["method"] == "drift"]
    logged = [(run, rows) for run, rows in logged if rows]
    if not logged:
        return None
    figure, panels = _panels(len(logged), 9.0, 3.0, columns=1)
    for (run, rows), axes in zip(logged, panels, strict=True):
        names = [name for name in rows[0] if name.startswith("experts/")]
        columns = [_column(rows, name) for name in ("step", "online", *names)]
        steps, accuracy, *weights = _binned(columns, len(rows), 2 * _POINTS)
        places = steps * run.results["config"]["batch_size"]
        labels = [name.removeprefix("experts/") for name in names]
        axes.stackplot(places, weights, labels=labels, colors=_EXPERT_COLOURS)
        axes.plot(places, accuracy, color="black", linewidth=1, label="accuracy")
        axes.set(title=as_text(run.name), xlabel="rows", ylabel="weight", ylim=(0, 1))
        axes.margins(x=0)
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize="small")
    return figure


def calibration(runs: Runs) -> Figure | None:
    """Accuracy against confidence in the final test. Bins with under ten examples are left out."""
    figure, (axes,) = _panels(1, 6.0, 4.2)
    for index, run in _tested(runs):
        if "calibration_bins" in run.results:
            bins = np.sum(run.results["calibration_bins"], (0, 1))
            count, confidence, right = bins[bins[:, 0] >= 10].T
            style = {"color": _colour(index), "label": as_text(run.name), "markersize": 4}
            axes.plot(100 * confidence / count, 100 * right / count, "o-", **style)
    if not axes.lines:
        return None
    axes.plot([0, 100], [0, 100], ":", color="grey")
    axes.set(xlabel="confidence (%)", ylabel="accuracy (%)")
    return with_legend(figure)


FIGURES: dict[str, Callable[[Runs], Figure | None]] = {
    "accuracy-matrix": accuracy_matrix,
    "learning-curves": learning_curves,
    "anytime": anytime,
    "forgetting": forgetting,
    "plasticity": plasticity,
    "risks": risks,
    "responsibilities": responsibilities,
    "experts": experts,
    "calibration": calibration,
}


def _tested(runs: Runs) -> list[tuple[int, Finished]]:
    """The runs whose tests count no learnt example, each with the index that gives its colour."""
    return [(index, run) for index, run in enumerate(runs) if not untested(run.results)]


def _panels(count: int, width: float, height: float, columns: int = 2) -> tuple[Figure, list[Any]]:
    columns, rows = min(columns, count), -(-count // columns)
    figure = Figure(figsize=(width * columns + 1, height * rows), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, index + 1) for index in range(count)]


def _line(run: Finished) -> str:
    return "o-" if len(run.trained) <= MOST_MARKED else "-"


def _colour(index: int) -> Any:
    return matplotlib.colormaps["tab20"](2 * index % 20 + index // 10 % 2)


def _column(rows: Sequence[dict[str, float]], name: str) -> np.ndarray:
    return np.array([row.get(name) for row in rows], float)


def _loss_curve(run: Finished) -> list[np.ndarray]:
    """The steps and each repeat's losses, or nothing if no loss was logged but zero."""
    logged = list(map(run.steps, run.repeats))
    losses = [_column(rows, "loss") for rows in logged]
    if not all(loss.any() for loss in losses):
        return []
    return _binned([_column(logged[0], "step"), *losses], min(map(len, logged)))


def _binned(columns: Sequence[np.ndarray], length: int, points: int = _POINTS) -> list[np.ndarray]:
    """Each column's means over at most `points` equal runs of its first `length` rows."""
    return [
        np.array([p.mean() for p in np.array_split(c[:length], min(points, length))])
        for c in columns
    ]
