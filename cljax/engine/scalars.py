"""A run's progress as flat rows of numbers, for files, TensorBoard and callbacks.

Every row has "stage", from 0, and "step": the steps taken since the run began.
"""

import numpy as np

from cljax.engine.history import ONLINE, Record, Run

Row = dict[str, float]

_LONGEST = 64


def of_steps(run: Run, stage: int, start: int, info: dict[str, np.ndarray]) -> list[Row]:
    """A row for each step. A short vector in the info becomes "name/0", "name/1" and so on."""
    first = steps_before(run, stage) + start + 1
    columns = {"step": list(range(first, first + len(info["loss"])))}
    for name, values in info.items():
        if values.ndim == 1 and name not in ONLINE:
            columns[name] = _short(values)
        elif values.ndim == 2 and values.shape[1] <= _LONGEST:
            columns |= {f"{name}/{index}": _short(column) for index, column in enumerate(values.T)}
    if run.online:
        columns["online"] = _short(np.divide(*(info[name] for name in ONLINE)))
    rows = zip(*columns.values(), strict=True)
    return [{"stage": stage, **dict(zip(columns, row, strict=True))} for row in rows]


def of_test(run: Run, record: Record) -> Row:
    """The latest test: "test/DOMAIN" is the accuracy, or a regression's score."""
    values = zip(run.stream.domains, record.scores[-1].tolist(), strict=True)
    step = steps_before(run, record.stage) + record.step
    return {"stage": record.stage, "step": step, **{f"test/{name}": v for name, v in values}}


def steps_before(run: Run, stage: int) -> int:
    return sum(feed.steps for feed in run.stream.stages[:stage])


def _short(values: np.ndarray) -> list:
    return [float(f"{value:.6g}") for value in values.astype(float).tolist()]
