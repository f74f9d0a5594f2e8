"""Drives a closed-form learner whose state is NumPy's, so that learning compiles nothing.

`NumpyPiecemeal` and `NumpyGroup` stand in for `Piecemeal` and `Group`.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from cljax.checks import InputError
from cljax.data.streams import Feed
from cljax.engine import evaluation, history
from cljax.engine.devices import Layout
from cljax.engine.history import Record, Run
from cljax.engine.loop import Group, Observer, Pace, Work
from cljax.engine.piecemeal import Piecemeal
from cljax.methods.closed_form import fitting, packing
from cljax.types import Batch, Learner, Prediction, State, Tree

_NO_KEY: Any = None
_JUDGED_AT_ONCE = 512
_judged = jax.jit(evaluation.judged)


class NumpyPiecemeal(Piecemeal):
    """Gives a learner any number of rows in one step."""

    def init(self, data: Tree) -> State:
        return self.learner.init(self.seed, data)  # type: ignore[arg-type]

    def grow(self, old: State, fresh: State) -> State:
        return self.learner.grow(old, fresh)

    def solve(self, state: State, stage: int) -> State:
        return self.learner.solve(_NO_KEY, state)  # type: ignore[misc]

    def learn(self, state: State, rows: Batch, *_: Any, **__: Any) -> State:
        return _learnt(self.learner, state, rows)


class NumpyGroup(Group):
    """Runs whose streams are on the host. Its `state` is a list, with each run's."""

    def __init__(
        self,
        runs: Sequence[Run],
        layout: Layout,
        inputs: None = None,
        *,
        observer: Observer | None = None,
        states: Sequence[State] | None = None,
    ) -> None:
        self.runs, self.layout, self.observer = runs, layout, observer
        self.records = [Record() for _ in runs]
        self.state = states  # type: ignore[assignment]

    @property
    def states(self) -> list[State]:
        return self._state  # type: ignore[return-value]

    @property
    def shapes(self) -> State:
        return self.states[0]

    def prepare(self, *, memorisation: bool = False) -> None:
        pass

    def to_host(self, tree: Tree) -> list[Tree]:
        """Each run's arrays, as a checkpoint holds them."""
        return [packing.to_arrays(state) for state in tree]

    def restore(self, records: Sequence[Record], states: Sequence[State]) -> None:
        self.records, self.state = list(records), list(states)  # type: ignore[assignment]

    def _grow(self, stage: int) -> None:
        pass

    def _steps(self, pace: Pace) -> Work:
        """Rounding follows the size of a piece of work, so the clock must not decide that."""
        return super()._steps(lambda kind: self.runs[0].stream.starts[-1])

    def _train(self, stage: int, start: int, count: int) -> None:
        info = {"loss": np.zeros(count)}
        for index, run in enumerate(self.runs):
            rows = _real_rows(run.stream.stages[stage], start, start + count)
            self.states[index] = _learnt(run.learner(stage), self.states[index], rows)
            self.records[index].note_steps(info)
            if self.observer:
                self.observer(index, history.rows_of_steps(run, stage, start, info))

    def _test(self, tests: Sequence[int], pace: Pace) -> Any:
        rows = []
        for index, run in enumerate(self.runs):
            learner = run.learner(self.records[index].stage)
            state = self.states[index] = learner.solve(_NO_KEY, self.states[index])  # type: ignore[misc]
            rows.append([_totals(learner, state, run.stream.tests[test]) for test in tests])
        yield "test", sum(self.runs[0].stream.tests[test].steps for test in tests)
        return rows


def _learnt(learner: Learner, state: State, rows: Batch) -> State:
    state, info = learner.step(_NO_KEY, state, rows)
    if not np.isfinite(info["loss"]):
        raise InputError(
            f"an input or a weight is larger than {fitting.LARGEST:g}, so its square would "
            "overflow: scale it down"
        )
    return state


def _real_rows(feed: Feed, start: int, stop: int) -> Batch:
    plans = feed.plan(start, stop)
    return jax.tree.map(lambda leaf: leaf[plans.mask], plans)


def _totals(learner: Learner, state: State, test: Feed) -> dict[str, Any]:
    """What `history.totals` gives for one domain."""
    classes = jax.tree.map(lambda row: row[None], {"allowed": test.allowed, "own": test.own})
    judge = evaluation.Judge(**classes)
    parts = []
    for start in range(0, test.steps, test.chunk):
        rows = _real_rows(test, start, min(start + test.chunk, test.steps))
        outputs = learner.predict(_NO_KEY, state, rows.x).outputs[0]
        for block in _of_one_size(replace(rows, x=outputs)):
            prediction = Prediction(outputs=block.x[None], weights=np.ones(1, np.float32))  # type: ignore[arg-type]
            parts.append(_judged(prediction, block, judge))
    sums = {name: np.stack([part[name] for part in parts]) for name in parts[0]}
    return history.totals(sums, episodic=False)


def _of_one_size(rows: Batch) -> Iterator[Batch]:
    """Padded blocks, so that one small program judges them all."""
    for start in range(0, len(rows.y), _JUDGED_AT_ONCE):
        places = np.arange(start, start + _JUDGED_AT_ONCE)
        chosen = places % len(rows.y)
        yield Batch(x=rows.x[chosen], y=rows.y[chosen], mask=places < len(rows.y))
