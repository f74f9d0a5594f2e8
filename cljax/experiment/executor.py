"""Takes many runs to their ends: grouping, pacing, timing, checkpoints and stopping."""

import collections
import time
from collections.abc import Callable, Mapping

import jax
import numpy as np

from cljax.buffers import Buffer
from cljax.checks import RunFailed, Stopped
from cljax.engine.devices import Layout
from cljax.engine.divergence import Watch
from cljax.engine.history import Record, Run
from cljax.engine.in_numpy import NumpyGroup
from cljax.engine.loop import Group, Observer
from cljax.experiment import hosts
from cljax.experiment.console import Console
from cljax.experiment.store.logs import Logs
from cljax.io import closed_form_states
from cljax.io.checkpoints import Arrays, Checkpoints, filled
from cljax.methods.closed_form import packing
from cljax.types import State

_CALL_SECONDS = 0.5
"""How long one call to the device should take: signals and the progress bar wait that long."""


class Executor:
    """Runs what has not finished, and returns every run's record.

    Args:
        checkpoints: Where to save and resume from; None keeps nothing.
        should_stop: Asked after each piece of work. If so, the runs are saved and abandoned.
        starts: For each seed, the state that its runs go on from.
        meanwhile: Called when programs have begun to compile, to start work that can overlap.
        at_end: Gets the name and the last state of each run that this call finishes.
    """

    def __init__(
        self,
        console: Console,
        checkpoints: Checkpoints | None = None,
        *,
        logs: Logs | None = None,
        checkpoint_seconds: float = 60.0,
        should_stop: Callable[[], bool] = lambda: False,
        starts: Mapping[int, State] | None = None,
        meanwhile: Callable[[], None] = lambda: None,
        at_end: Callable[[str, State], None] | None = None,
    ) -> None:
        self._starts, self._meanwhile, self._at_end = starts, meanwhile, at_end
        self.console, self.checkpoints, self.logs = console, checkpoints, logs
        self.checkpoint_seconds, self.should_stop = checkpoint_seconds, should_stop
        self.seconds = {"compile": 0.0, "train": 0.0, "evaluate": 0.0}
        self.earlier_seconds = 0.0
        self._started = time.perf_counter()

    def finish(
        self,
        runs: dict[str, Run],
        layout: Layout,
        *,
        may_diverge: bool = False,
    ) -> dict[str, Record]:
        """Finishes runs, given by name, that share their data and their shapes.

        Args:
            may_diverge: Give up on a run whose loss is not finite, rather than on all of them.
        """
        arrays: dict[str, Arrays] = {}
        records = {name: self._stored(name, arrays) for name in runs}
        stream = next(iter(runs.values())).stream
        waiting = collections.defaultdict(list)
        for name, record in records.items():
            if record.stage < len(stream.stages) and not record.failure:
                waiting[record.position].append(name)
        groups = [
            names[start : start + layout.width]
            for names in waiting.values()
            for start in range(0, len(names), layout.width)
        ]
        if not groups:
            return records
        inputs = layout.share(stream.inputs())
        left = [_steps_left(runs[g[0]], records[g[0]]) for g in groups]
        with self.console.progress(sum(left)):
            for names in groups:
                before = layout.compile_seconds
                members = [runs[name] for name in names]
                observer = self._observer({name: (runs[name], records[name]) for name in names})
                states = [self._starts[run.seed] for run in members] if self._starts else None
                driver: Callable[..., Group] = NumpyGroup if members[0].in_numpy else Group
                group = driver(members, layout, inputs, observer=observer, states=states)
                if any(records[names[0]].position):
                    self._restore(group, {name: records[name] for name in names}, arrays)
                group.prepare(memorisation=_has_memorisation(group))
                self._meanwhile()
                watch = Watch(group)
                self.seconds["compile"] += layout.compile_seconds - before
                self._drive(group, watch, names, may_diverge)
                records.update(zip(names, group.records, strict=True))
                if self._at_end:
                    for name, state in zip(names, group.to_host(group.state), strict=True):
                        self._at_end(name, state)
        self._on_checkpoints(Checkpoints.wait)
        return records

    def _drive(self, group: Group, watch: Watch, names: list[str], may_diverge: bool) -> None:
        pace, sent = {"train": 1, "test": 1}, ("", 0)
        stages, layout = len(group.runs[0].stream.stages), group.layout
        saved = mark = time.perf_counter()
        compiled = layout.compile_seconds
        for kind, steps in group.advance(pace.__getitem__):
            now, compiling = time.perf_counter(), layout.compile_seconds - compiled
            # Hosts must take the same steps and save at the same ones, so they share one clock.
            spent, unsaved, stop = hosts.largest(
                now - mark - compiling, now - saved, self.should_stop()
            )
            # The device is a piece of work ahead, so the wait was for the piece before this one.
            if sent[0] == kind and sent[1]:
                pace[kind] = max(
                    1, int(sent[1] * _CALL_SECONDS / max(spent, _CALL_SECONDS / 32, 1e-3))
                )
            sent, saving = (
                (kind, steps),
                stop or kind == "stage" or unsaved >= self.checkpoint_seconds,
            )
            if saving:
                group.catch_up()
                sent = kind, steps * (kind == "test")
            self.seconds["compile"] += compiling
            self.seconds["evaluate" if kind == "test" else "train"] += (
                time.perf_counter() - mark - compiling
            )
            at, failures = group.records[0], [r.failure for r in group.records if r.failure]
            if failures and not may_diverge:
                self._on_checkpoints(Checkpoints.wait)
                index = next(i for i, record in enumerate(group.records) if record.failure)
                raise RunFailed(
                    f"{watch.explain(index)}: if the loss grew first, lower --learning-rate; "
                    "JAX_DEBUG_NANS=1 shows the line"
                )
            lost = len(failures) == len(names)
            self.console.advance(names, kind, steps, at.stage, stages)
            if kind == "stage":
                if at.stage == stages:
                    self._note_memorisation(group)
                self.console.stage_done(names, group.records, group.runs[0].stream)
            if saving or lost:
                self._save(names, group.records, watch.look())
                saved = time.perf_counter()
            self._on_checkpoints(Checkpoints.wait if stop else Checkpoints.check)
            if stop:
                raise Stopped("stopped, and saved: to go on, add --resume to the same command")
            if lost:
                return
            mark, compiled = time.perf_counter(), layout.compile_seconds

    def _observer(self, runs: dict[str, tuple[Run, Record]]) -> Observer | None:
        """Takes the runs' logs back to their checkpoints, and gives what writes on from there."""
        if (logs := self.logs) is None:
            return None
        names = list(runs)

        def rewind() -> None:
            for name, (run, record) in runs.items():
                logs.rewind(name, run.steps_taken(record), len(record.tests) + len(record.checks))

        hosts.on_first(rewind)
        return lambda index, rows: hosts.on_first(lambda: logs.write(names[index], rows))

    def _note_memorisation(self, group: Group) -> None:
        if not _has_memorisation(group):
            return
        before = group.layout.compile_seconds
        for record, value in zip(group.records, group.memorisation(), strict=True):
            record.stages[-1]["memorisation"] = value
        self.seconds["compile"] += group.layout.compile_seconds - before

    def _save(self, names: list[str], records: list[Record], states: list[State]) -> None:
        if self.checkpoints is not None:
            runs = dict(zip(names, zip(records, states, strict=True), strict=True))
            total = self.earlier_seconds + time.perf_counter() - self._started
            self._on_checkpoints(lambda saver: saver.save(runs, self.seconds | {"total": total}))

    def _on_checkpoints(self, action: Callable[[Checkpoints], None]) -> None:
        if (saver := self.checkpoints) is not None:
            hosts.on_first(lambda: action(saver))

    def _stored(self, name: str, arrays: dict[str, Arrays]) -> Record:
        """A run's newest record. On the first host, its state's arrays go into `arrays`."""

        def read() -> dict | None:
            found = self.checkpoints.newest(name) if self.checkpoints else None
            if found is None:
                return None
            notes, arrays[name] = found
            return notes

        notes = hosts.on_first(read)
        if notes is None:
            return Record()
        self.earlier_seconds = max(self.earlier_seconds, notes["seconds"]["total"])
        self.seconds = {k: max(v, notes["seconds"][k]) for k, v in self.seconds.items()}
        return Record(**notes["record"])

    def _restore(self, group: Group, records: dict[str, Record], arrays: dict[str, Arrays]) -> None:
        if isinstance(group, NumpyGroup):
            stored = [closed_form_states.migrated(arrays.pop(name)) for name in records]
            group.restore([*records.values()], [*map(packing.from_arrays, stored, group.states)])
            return
        states = [jax.tree.map(lambda s: np.zeros(s.shape[1:], s.dtype), group.shapes)] * len(
            records
        )

        def fill() -> None:
            states[:] = [filled(states[0], arrays.pop(name)) for name in records]

        hosts.on_first(fill)
        group.restore(list(records.values()), hosts.from_first(states))


def _steps_left(run: Run, record: Record) -> int:
    stream = run.stream
    last, steps = len(stream.stages), np.array([test.steps for test in stream.tests])
    rows = range(len(record.tests), last + 1) if run.every_stage else [last][len(record.tests) :]
    testing = sum(steps[stream.tested(stages)].sum() for stages in rows)
    if run.test_every:
        testing += (stream.starts[-1] // run.test_every - len(record.checks)) * steps.sum()
    return int(stream.starts[-1] - run.steps_taken(record) + testing)


def _has_memorisation(group: Group) -> bool:
    """A memory of floats may hold standardised inputs, which `predict` would scale again."""
    memory, stream = group.shapes.memory, group.runs[0].stream
    if stream.episodic or stream.regression or not isinstance(memory, Buffer):
        return False
    labelled = isinstance(memory.data, dict) and {"x", "y"} <= set(memory.data)
    return labelled and stream.numbering.datasets[0].x.dtype == "uint8"
