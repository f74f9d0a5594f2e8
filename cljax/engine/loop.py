"""The driver: stages, chunks of steps, hooks and tests. It knows no method and no device."""

import copy
import functools
import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from cljax import frozen, trees
from cljax.data.streams import Feed
from cljax.engine import bundling, history, programs, sizes
from cljax.engine.devices import Layout, is_debugging
from cljax.engine.evaluation import Judge
from cljax.engine.history import Record, Row, Run
from cljax.types import Array, State, Tree, no_hook

Work = Iterator[tuple[str, int]]
Pace = Callable[[str], int]
Observer = Callable[[int, list[Row]], None]
"""Gets a run's place in its group, and the scalars of some steps or of one test."""


class Group:
    """Runs that advance together: they have equal shapes, and are at the same position.

    Args:
        inputs: The streams' inputs, from `layout.share`.
        states: Where each run starts, in place of its learner's `init`. One that has fewer
            classes than the learner grows.
    """

    def __init__(
        self,
        runs: Sequence[Run],
        layout: Layout,
        inputs: Array | None,
        *,
        observer: Observer | None = None,
        states: Sequence[State] | None = None,
    ) -> None:
        self.runs, self.layout, self.observer = runs, layout, observer
        self.records = [Record() for _ in runs]
        sizes.check_tests(runs[0])
        self._shared = programs.Shared(inputs=inputs)
        self._views = layout.stack([run.stream.numbering.views() for run in runs])
        self._judge = layout.stack([_judge_of(run, layout) for run in runs])
        self._unread: tuple[int, int, int, Tree] | None = None
        self._init: Callable[[], State] | None = None
        if states is None:
            shapes, self._init = self._initial(0)
            self._place(shapes)
        else:
            self._place(layout.stack(frozen.stripped(states)))
            self._grow(0)

    @property
    def state(self) -> State:
        """The runs' states on the devices, stacked, and without their frozen weights.

        Reading it waits for any steps that are under way, and enters them in `records`.
        """
        self.catch_up()
        return self._latest()

    @state.setter
    def state(self, state: State) -> None:
        self._state, self._init, self._unread = state, None, None

    @property
    def shapes(self) -> State:
        """The shapes and dtypes of `state`, without waiting for it."""
        return self._state

    def prepare(self, *, memorisation: bool = False) -> None:
        """Starts to compile the programs of the stage in hand side by side, and does not wait."""
        run, stage = self.runs[0], self.records[0].stage
        if is_debugging() or stage == len(run.stream.stages):
            return
        context, state, prepare = self.context(stage), self.shapes, self.layout.prepare
        if self._learner(stage).solve:
            prepare(programs.solve, self._shared, state, context, donate=True)
        for alike, room in self._bundles:
            plans = self._test_plans([(next(iter(alike)), 0)], room)
            prepare(programs.test, self._counted(1), state, context, *plans)
        shared, *rest = self._training_data(stage, 0, 1)
        prepare(programs.train, shared, state, *rest, donate=True)
        for hook in (programs.begin_stage, programs.end_stage):
            if (sample := self._hook_sample(hook)) is not None:
                prepare(hook, self._shared, state, context, sample, donate=True)
        if memorisation and _form(run.recipes[stage]) == _form(run.recipes[-1]):
            prepare(programs.memorisation, self._shared, state, context)

    def to_host(self, tree: Tree) -> list[Tree]:
        return self.layout.unstack(tree, len(self.runs))

    def restore(self, records: Sequence[Record], states: Sequence[State]) -> None:
        self.records, self.state = list(records), self.layout.stack(states)

    def replica(self, records: Sequence[Record], states: Sequence[State]) -> "Group":
        """The same runs at an earlier position, with no tests but the last and no observer."""
        other = copy.copy(self)
        other.runs = [replace(run, every_stage=False, test_every=0) for run in self.runs]
        other.observer = None
        other.restore([record.copy() for record in records], states)
        return other

    def advance(self, pace: Pace = lambda kind: sys.maxsize) -> Work:
        """Runs to the end, `pace(kind)` steps at a time, which does not affect the result.

        After each piece of work it yields the kind ("train", "test", "hook" or "stage") and the
        number of steps. At any of them, `state` and then `records` are all that a resumed run
        needs. Until `state` is read, the device works a chunk of steps ahead of the host.
        """
        run, at = self.runs[0], self.records[0]
        if run.every_stage and not at.tests:
            yield from self._evaluate(0, pace)
        for stage in range(at.stage, len(run.stream.stages)):
            if len(at.stages) == stage:
                for record in self.records:
                    record.stages.append({})
                if stage and _form(run.recipes[stage]) != _form(run.recipes[stage - 1]):
                    self._grow(stage)
                self._hook(programs.begin_stage)
                yield "hook", 0
            yield from self._steps(pace)
            if not at.ended:
                self._review()
                self._hook(programs.end_stage)
                self._set(ended=True)
                yield "hook", 0
            if run.every_stage or stage == len(run.stream.stages) - 1:
                yield from self._evaluate(stage + 1, pace)
            self._set(stage=stage + 1, step=0, ended=False)
            yield "stage", 0

    def context(self, stage: int, step: int = 0) -> programs.Context:
        run = self.runs[0]
        each = [(r.recipes[stage], np.uint32(r.seed), r.stage(stage, step)) for r in self.runs]
        recipe, seed, position = self.layout.stack(each)
        judge = replace(self._judge, growing=_form(run.recipes[stage]) != _form(run.recipes[-1]))
        return programs.Context(
            recipe=recipe,
            views=self._views,
            seed=seed,
            stage=position,
            judge=judge,
            online=run.online,
        )

    def training_arguments(self, stage: int, start: int, count: int) -> tuple[Tree, ...]:
        """What `programs.train` takes for `count` steps, in shapes that never change."""
        shared, *rest = self._training_data(stage, start, count)
        return shared, self._latest(), *rest

    def _training_data(self, stage: int, start: int, count: int) -> tuple[Tree, ...]:
        shared, plans = self._chunk(stage, start, count)
        run, fresh = self.runs[0], None
        if run.stream.stages[stage].fresh and (run.online or self._learner(stage).asks_fresh):
            feeds: list[Any] = self._feeds(stage)
            marks = [feed.fresh(start, start + count) for feed in feeds]
            fresh = self.layout.stack(_padded(marks, feeds[0].chunk))
        return shared, self.context(stage, start), plans, fresh

    def test_all(self) -> list[list[dict[str, Any]]]:
        """Each run's totals on every domain, from the state as it is."""
        work = self._test(range(len(self.runs[0].stream.tests)), lambda kind: sys.maxsize)
        while True:
            try:
                next(work)
            except StopIteration as end:
                return end.value

    def memorisation(self) -> list[float]:
        """Each run's accuracy on the examples in its memory."""
        context = self.context(len(self.runs[0].recipes) - 1)
        values = self.layout.call(programs.memorisation, self._shared, self.state, context)
        return list(map(float, self.to_host(values)))

    @functools.cached_property
    def _learner(self) -> Callable[[int], Any]:
        """A stage's learner, built on the host to see what it asks for."""
        return functools.lru_cache(maxsize=1)(self.runs[0].learner)

    @functools.cached_property
    def _bundles(self) -> list[tuple[dict[int, Feed], int]]:
        """The tests that share a program, and the most steps of them in one call."""
        return [(alike, bundling.room(alike)) for alike in bundling.by_shape(self.runs[0].stream)]

    def _initial(self, stage: int) -> tuple[State, Callable[[], State]]:
        """The shapes of a stage's fresh state, and a function that waits for the state."""
        sizes.check_batch(self.runs[0], stage)
        plans = self.layout.stack_plans([feed.plan(0, 1) for feed in self._feeds(stage)])
        shared = programs.Shared(inputs=self._shared.inputs)
        arguments = programs.init, shared, self.context(stage), plans
        if is_debugging():
            state = self.layout.call(*arguments)
            return state, lambda: state
        options: Any = {"runs_once": True, "check": sizes.check_state}
        shapes = self.layout.prepare(*arguments, **options).results
        return shapes, lambda: self.layout.call(*arguments, **options)

    def _latest(self) -> State:
        """The state after the steps that were last sent, which may still be under way."""
        if self._init:
            self.state = self._init()
        return self._state

    def _place(self, state: State) -> None:
        self._state = state
        self._shared = replace(self._shared, weights=self.layout.share_frozen(state))

    def _grow(self, stage: int) -> None:
        """Makes room for a stage's classes, if its learner has more than the state."""
        if sizes.has_more_classes(self.runs[0], stage, self.state):
            arguments = self.state, self.context(stage), self._initial(stage)[1]()
            self._place(self.layout.call(programs.grow, self._shared, *arguments))

    def _steps(self, pace: Pace) -> Work:
        run, at = self.runs[0], self.records[0]
        feed, every = run.stream.stages[at.stage], run.test_every or sys.maxsize
        while True:
            if len(at.checks) < run.steps_taken(at) // every:
                yield from self._check(pace)
            until_check = every - run.steps_taken(at) % every
            if not (count := min(pace("train"), feed.steps - at.step, feed.chunk, until_check)):
                return
            self._train(at.stage, at.step, count)
            self._set(step=at.step + count)
            if at.step == feed.steps or count == until_check or is_debugging():
                self.catch_up()
            yield "train", count

    def _train(self, stage: int, start: int, count: int) -> None:
        arguments = self.training_arguments(stage, start, count)
        self._state, infos = self.layout.call(programs.train, *arguments, donate=True)
        self.catch_up()
        self._unread = stage, start, count, infos

    def catch_up(self) -> None:
        """Waits for the chunk that was last sent, and enters it in `records`."""
        if self._unread is None:
            return
        (stage, start, count, infos), self._unread = self._unread, None
        for index, info in enumerate(trees.take(self.to_host(infos), slice(count))):
            bad = np.flatnonzero(~np.isfinite(info["loss"]))
            if len(bad):
                self._fail(index, f"at step {start + bad[0] + 1} of stage {stage + 1}")
            self.records[index].note_steps(info)
            if self.observer:
                self.observer(index, history.rows_of_steps(self.runs[index], stage, start, info))

    def _hook(self, program: Callable[..., Tree]) -> None:
        if (sample := self._hook_sample(program)) is not None:
            self._update(program, sample)

    def _hook_sample(self, program: Callable[..., Tree]) -> Tree:
        """The plans that a hook takes in the stage in hand, or None if it is not to be called."""
        stage = self.records[0].stage
        learner, feeds = self._learner(stage), self._feeds(stage)
        if not self.runs[0].hooks or getattr(learner, program.__name__) is no_hook:
            return None
        wanted, own = -(-learner.hook_size // feeds[0].step_size), feeds[0].epoch_steps
        plans = [feed.plan(0, min(wanted, own)) for feed in feeds]
        if learner.hook_padding:
            lengths = (other.epoch_steps for other in self.runs[0].stream.stages)
            plans = _padded(plans, min(wanted, max(n for n in lengths if n <= 1.5 * own)))
        return self.layout.stack_plans(plans)

    def _review(self) -> None:
        stage = self.records[0].stage
        if not (self.runs[0].hooks and self._learner(stage).review):
            return
        feed, call = self._feeds(stage)[0], self.layout.call
        total = call(programs.review_start, self._shared, self.state, self.context(stage))
        for start in range(0, feed.epoch_steps, feed.chunk):
            shared, plans = self._chunk(stage, start, min(feed.chunk, feed.epoch_steps - start))
            arguments = total, self.context(stage, start), plans, self.state
            total = call(programs.review_add, shared, *arguments, donate=True)
        self._update(programs.review_finish, total)

    def _update(self, program: Callable[..., Tree], data: Tree) -> None:
        context = self.context(self.records[0].stage, self.records[0].step)
        self.state, infos = self.layout.call(
            program, self._shared, self.state, context, data, donate=True
        )
        for record, info in zip(self.records, self.to_host(infos), strict=True):
            record.note(info)

    def _evaluate(self, stages: int, pace: Pace) -> Work:
        """The test that follows so many stages."""
        domains = self.runs[0].stream.tested(stages)
        rows = (yield from self._test(domains, pace)) if domains else [[] for _ in self.runs]
        for index, (record, row) in enumerate(zip(self.records, rows, strict=True)):
            record.tests.append(row)
            self._observe_test(index, history.main_scores(domains, row))
            if row and not np.isfinite([record.latest(name) for name in record.measures]).all():
                self._fail(index, f"in the test after the last step of stage {record.stage + 1}")

    def _check(self, pace: Pace) -> Work:
        run, at = self.runs[0], self.records[0]
        seen = np.flatnonzero(run.stream.met(at.stage + 1)).tolist()
        rows = yield from self._test(seen, pace)
        for index, (record, row) in enumerate(zip(self.records, rows, strict=True)):
            by_test = history.main_scores(seen, row)
            scores = [by_test.get(test) for test in range(len(run.stream.tests))]
            position = {"stage": at.stage, "step": run.steps_taken(at)}
            record.checks.append(position | {"scores": scores, "overall": history.overall(row)})
            self._observe_test(index, by_test)

    def _test(self, tests: Sequence[int], pace: Pace) -> Any:
        """Yields its work, and returns each run's totals for each of `tests`.

        Tests whose steps have one shape are packed into the same calls.
        """
        stream, at = self.runs[0].stream, self.records[0]
        context = self.context(at.stage, at.step)
        if self._learner(at.stage).solve:
            self.state = self.layout.call(
                programs.solve, self._shared, self.state, context, donate=True
            )
        found: dict[int, list[Tree]] = {test: [] for test in tests}
        unread: list[tuple[list[bundling.Place], Tree]] = []
        for alike, room in self._bundles:
            waiting = ((t, step) for t in tests if t in alike for step in range(alike[t].steps))
            while places := list(itertools.islice(waiting, min(pace("test"), room))):
                arguments = self.state, context, *self._test_plans(places, room)
                sums = self.layout.call(programs.test, self._counted(len(places)), *arguments)
                for earlier, their_sums in unread:
                    bundling.sort_into(found, earlier, self.to_host(their_sums))
                unread = [(places, sums)]
                yield "test", len(places)
        for earlier, their_sums in unread:
            bundling.sort_into(found, earlier, self.to_host(their_sums))
        yield "test", 0
        by_test = [
            [history.totals(sums, stream.episodic) for sums in bundling.joined(found[test])]
            for test in tests
        ]
        return [list(row) for row in zip(*by_test, strict=True)]

    def _test_plans(self, places: Sequence[bundling.Place], room: int) -> tuple[Tree, Array]:
        plans = [bundling.planned(run.stream, places) for run in self.runs]
        numbers = _padded(np.array(places, np.int32), room)
        return self.layout.stack_plans(_padded(plans, room)), self.layout.stack([numbers])

    def _observe_test(self, index: int, scores: dict[int, float]) -> None:
        if self.observer:
            self.observer(
                index, [history.row_of_test(self.runs[index], self.records[index], scores)]
            )

    def _feeds(self, stage: int) -> list[Feed]:
        return [run.stream.stages[stage] for run in self.runs]

    def _chunk(self, stage: int, start: int, count: int) -> tuple[programs.Shared, Tree]:
        feeds = self._feeds(stage)
        plans = _padded([feed.plan(start, start + count) for feed in feeds], feeds[0].chunk)
        return self._counted(count), self.layout.stack_plans(plans)

    def _counted(self, count: int) -> programs.Shared:
        return replace(self._shared, count=self.layout.share(np.int32(count)))

    def _fail(self, index: int, where: str) -> None:
        record, seed = self.records[index], self.runs[index].seed
        record.failure = record.failure or f"the loss of seed {seed} was not finite {where}"

    def _set(self, **changes: Any) -> None:
        for record in self.records:
            vars(record).update(changes)


def _judge_of(run: Run, layout: Layout) -> Judge:
    rows = [{"allowed": test.allowed, "own": test.own} for test in run.stream.tests]
    tables = jax.tree.map(lambda *leaves: np.stack(leaves), *rows)
    trained = run.stream.stages[0].allowed
    ways = len(trained) if run.stream.episodic and trained is not None else 0
    repeating = run.online and any(feed.steps > feed.epoch_steps for feed in run.stream.stages)
    devices = layout.episode_devices
    return Judge(**tables, score=run.score, ways=ways, repeating=repeating, episode_devices=devices)


def _form(recipe: Tree) -> Any:
    """Recipes of one form differ only in float settings, so their states have equal shapes."""
    return jax.tree.structure(recipe)


def _padded(tree: Tree, steps: int) -> Tree:
    return jax.tree.map(lambda x: np.pad(x, [(0, steps - len(x))] + [(0, 0)] * (x.ndim - 1)), tree)
