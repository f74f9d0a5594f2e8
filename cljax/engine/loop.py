"""The driver: stages, chunks of steps, hooks and evaluation. It knows no method and no device."""

import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from cljax import trees
from cljax.data.streams import Feed
from cljax.engine import programs, scalars
from cljax.engine.devices import Layout
from cljax.engine.history import Record, Run, totals
from cljax.types import Array, State, Tree, no_hook

Work = Iterator[tuple[str, int]]
Observer = Callable[[int, list[scalars.Row]], None]
"""Gets a run's place in its group, and the scalars of some steps or of one test."""


class Group:
    """Runs that advance together: they have equal shapes, and are at the same position.

    Args:
        inputs: The streams' inputs, from `layout.share`.
        hooks: Whether to tell the learners of stage boundaries.
        every_stage: Whether to evaluate before training and after each stage, or only at the end.
        state: Where every run starts, in place of its learner's `init`.
    """

    def __init__(
        self,
        runs: Sequence[Run],
        layout: Layout,
        inputs: Array | None,
        *,
        hooks: bool = True,
        every_stage: bool = True,
        observer: Observer | None = None,
        state: State | None = None,
    ) -> None:
        self.runs, self.layout, self.inputs = runs, layout, inputs
        self.hooks, self.every_stage, self.observer = hooks, every_stage, observer
        self.views = layout.stack([run.stream.numbering.views() for run in runs])
        self.records = [Record() for _ in runs]
        if state is None:
            plans = layout.stack_plans([run.stream.stages[0].plan(0, 1) for run in runs])
            self.state = layout.call(programs.init, inputs, self.context(0), plans)
        else:
            self.state = layout.stack([state])

    def to_host(self, tree: Tree) -> list[Tree]:
        return self.layout.unstack(tree, len(self.runs))

    def restore(self, records: Sequence[Record], states: Sequence[State]) -> None:
        self.records, self.state = list(records), self.layout.stack(states)

    def advance(self, pace: Callable[[str], int] = lambda kind: sys.maxsize) -> Work:
        """Runs to the end, `pace(kind)` steps at a time, which does not affect the result.

        After each piece of work it yields the kind ("train", "test", "hook" or "stage") and the
        number of steps. At any of them, `state` and `records` are all that a resumed run needs.
        """
        stages, at = self.runs[0].stream.stages, self.records[0]
        if self.every_stage and not at.tests:
            yield from self._evaluate(0, pace)
        for stage in range(at.stage, len(stages)):
            if len(at.stages) == stage:
                for record in self.records:
                    record.stages.append({})
                self._hook(programs.begin_stage, stage)
                yield "hook", 0
            while count := min(pace("train"), stages[stage].steps - at.step, stages[stage].chunk):
                self._train(stage, at.step, count)
                self._set(step=at.step + count)
                yield "train", count
            if not at.ended:
                self._hook(programs.end_stage, stage)
                self._set(ended=True)
                yield "hook", 0
            if self.every_stage or stage == len(stages) - 1:
                yield from self._evaluate(stage, pace)
            self._set(stage=stage + 1, step=0, ended=False)
            yield "stage", 0

    def context(self, stage: int, start: int = 0, test: int | None = None) -> programs.Context:
        index = np.int32(stage if test is None else test)
        recipe, seed, index, first = self.layout.stack(
            [(run.recipes[stage], np.uint32(run.seed), index, np.int32(start)) for run in self.runs]
        )
        return programs.Context(
            recipe=recipe,
            views=self.views,
            seed=seed,
            index=index,
            start=first,
            episode_devices=self.layout.episode_devices,
            score=self.runs[0].score,
            online=self.runs[0].online,
        )

    def chunk(self, feeds: Sequence[Feed], start: int, count: int) -> tuple[Tree, Tree]:
        """The shared argument and the plans for `count` steps, in shapes that never change."""

        def padded(leaf: np.ndarray) -> np.ndarray:
            return np.pad(leaf, [(0, feeds[0].chunk - count)] + [(0, 0)] * (leaf.ndim - 1))

        plans = jax.tree.map(padded, [feed.plan(start, start + count) for feed in feeds])
        return (self.inputs, self.layout.share(np.int32(count))), self.layout.stack_plans(plans)

    def _train(self, stage: int, start: int, count: int) -> None:
        shared, plans = self.chunk([run.stream.stages[stage] for run in self.runs], start, count)
        self.state, infos = self.layout.call(
            programs.train, shared, self.state, self.context(stage, start), plans, donate=True
        )
        for index, info in enumerate(trees.take(self.to_host(infos), slice(count))):
            bad = np.flatnonzero(~np.isfinite(info["loss"]))
            if len(bad):
                self._fail(index, f"at step {start + bad[0] + 1} of stage {stage + 1}")
            self.records[index].note_steps(info)
            if self.observer:
                self.observer(index, scalars.of_steps(self.runs[index], stage, start, info))

    def _hook(self, program: Callable[..., Tree], stage: int) -> None:
        learner = self.runs[0].recipes[stage]()
        if not self.hooks or getattr(learner, program.__name__) is no_hook:
            return
        feeds = [run.stream.stages[stage] for run in self.runs]
        count = min(-(-learner.hook_size // feeds[0].step_size), feeds[0].steps)
        plans = self.layout.stack_plans([feed.plan(0, count) for feed in feeds])
        self.state, infos = self.layout.call(
            program, self.inputs, self.state, self.context(stage), plans, donate=True
        )
        for index, info in enumerate(self.to_host(infos)):
            self.records[index].note(info)

    def _evaluate(self, stage: int, pace: Callable[[str], int]) -> Work:
        by_test = []
        for test, feeds in enumerate(zip(*(run.stream.tests for run in self.runs), strict=True)):
            allowed = self.layout.stack([feed.allowed for feed in feeds])
            pieces, start = [], 0
            while count := min(pace("test"), feeds[0].steps - start, feeds[0].chunk):
                shared, plans = self.chunk(feeds, start, count)
                context = self.context(stage, start, test)
                sums = self.layout.call(programs.test, shared, self.state, context, plans, allowed)
                pieces.append(trees.take(self.to_host(sums), slice(count)))
                start += count
                yield "test", count
            by_run = jax.tree.map(lambda *parts: np.concatenate(parts), *pieces)
            by_test.append([totals(sums, self.runs[0].stream.episodic) for sums in by_run])
        for index, row in enumerate(zip(*by_test, strict=True)):
            record = self.records[index]
            record.tests.append(list(row))
            if self.observer:
                self.observer(index, [scalars.of_test(self.runs[index], record)])
            if not np.isfinite([record.matrix(name)[-1] for name in record.measures]).all():
                self._fail(index, f"in the test after the last step of stage {stage + 1}")

    def _fail(self, index: int, where: str) -> None:
        record, seed = self.records[index], self.runs[index].seed
        record.failure = record.failure or f"the loss of seed {seed} was not finite {where}"

    def _set(self, **changes: Any) -> None:
        for record in self.records:
            vars(record).update(changes)
