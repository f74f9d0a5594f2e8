"""Streams: what to train on, in which order, and what to test on.

A stream holds no copies of examples. The host makes *plans*: batches or episodes whose `x` holds
(row, view) pairs. `fetch` swaps those for the inputs, on the device, inside the jitted step.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np

from cljax.checks import InputError
from cljax.data.datasets import Dataset, Domain
from cljax.types import Array, Batch, Tree, map_batches


@dataclass(frozen=True, kw_only=True, eq=False)
class Feed:
    """A stage's training data, or a domain's test data.

    Attributes:
        domains: The names of the domains in it.
        steps: The number of batches, or of meta-batches.
        step_size: The examples, or the episodes, in each.
        plan: (start, stop) -> the plans of those steps, stacked. It has no hidden state.
        epoch_steps: The steps of one pass, in which each example comes once.
        fresh: (start, stop) -> whether each example is the stream's first showing of it
            [steps, step_size]. None where all are, as with episodes.
        allowed: The outputs that a test chooses among [D].
        own: The classes of a test's own domain [D].
        chunk: The most steps in one call to the device.
    """

    domains: tuple[str, ...]
    steps: int
    step_size: int
    plan: Callable[[int, int], Tree]
    epoch_steps: int
    fresh: Callable[[int, int], np.ndarray] | None = None
    allowed: np.ndarray | None = None
    own: np.ndarray | None = None
    chunk: int = 256


@dataclass(frozen=True, eq=False)
class Numbering:
    """Numbers the rows and the views (pixel maps) of some distinct domains."""

    domains: tuple[Domain, ...]

    @classmethod
    def of(cls, domains: Sequence[Domain]) -> "Numbering":
        named: dict[str, Domain] = {}
        for domain in domains:
            first = named.setdefault(domain.name, domain)
            same_view = np.array_equal(np.asarray(first.pixels), np.asarray(domain.pixels))
            if not (
                same_view and (first.dataset, first.classes) == (domain.dataset, domain.classes)
            ):
                raise InputError(f"two different domains are named {domain.name!r}: rename one")
        kinds = {_kind(domain.dataset): domain.name for domain in domains}
        if len(kinds) != 1:
            found = ", ".join(f"{name} has {kind}" for kind, name in kinds.items())
            raise InputError(
                f"a stream needs domains with one kind of input ({found or 'got none'}): "
                "read the data sets together with `read`"
            )
        return cls(tuple(named.values()))

    def less(self, domains: Sequence[Domain], held_out: str | Sequence[str]) -> list[Domain]:
        """The domains to train on. Those that are held out need only have test examples."""
        names = [domain.name for domain in self.domains]
        held_out = [held_out] if isinstance(held_out, str) else held_out
        for name in held_out:
            if name not in names:
                listed = ", ".join(repr(domain.name) for domain in self.domains)
                raise InputError(f"cannot hold out {name!r}: the domains are {listed}")
        used = [domain for domain in domains if domain.name not in held_out]
        if not used:
            raise InputError("every domain is held out, so there is nothing to train on")
        return used

    @functools.cached_property
    def datasets(self) -> tuple[Dataset, ...]:
        return tuple(dict.fromkeys(domain.dataset for domain in self.domains))

    @functools.cached_property
    def targets(self) -> np.ndarray | None:
        """For every row, a regression's targets, or the indicators of several labels."""
        parts = [a for d in self.datasets for a in (d.targets, d.indicators) if a is not None]
        return np.concatenate(parts) if parts else None

    def views(self) -> np.ndarray | None:
        if all(domain.pixels is None for domain in self.domains):
            return None
        same = np.arange(self.datasets[0].x[0].size, dtype=np.int32)
        return np.stack([same if d.pixels is None else d.pixels for d in self.domains])

    @functools.cached_property
    def _places(self) -> dict[str, int]:
        return {domain.name: place for place, domain in enumerate(self.domains)}

    def entries(self, domain: Domain, split: str) -> np.ndarray:
        """The row, the view and the label of each example in a split of a domain [N, 3]."""
        rows = domain.rows(split)
        earlier = self.datasets[: self.datasets.index(domain.dataset)]
        view = self._places[domain.name]
        offset = sum(len(data.x) for data in earlier)
        return np.stack([rows + offset, np.full_like(rows, view), domain.dataset.y[rows]], axis=1)


@dataclass(frozen=True, kw_only=True, eq=False)
class Stream:
    """Stages to train on, and a test feed for each domain.

    Attributes:
        classes: The outputs that a network needs.
        episodic: Whether its steps are meta-batches of episodes, not batches.
        hosted: Whether the inputs stay on the host. Plans then hold the inputs themselves.
        learnt: The domains that were trained on before it began.
        test_on: Which domains are `tested` after each stage.
    """

    numbering: Numbering
    stages: tuple[Feed, ...]
    tests: tuple[Feed, ...]
    classes: int
    episodic: bool = False
    hosted: bool = False
    learnt: tuple[str, ...] = ()
    test_on: Literal["all", "seen", "current"] = "all"

    @property
    def regression(self) -> bool:
        return self.numbering.datasets[0].targets is not None

    def inputs(self) -> np.ndarray | None:
        """What goes to the device once, for `fetch` to read from."""
        arrays = [data.x for data in self.numbering.datasets]
        return None if self.hosted else arrays[0] if len(arrays) == 1 else np.concatenate(arrays)

    @functools.cached_property
    def starts(self) -> list[int]:
        """The steps before each stage and, last, those of the whole stream."""
        return [0, *itertools.accumulate(stage.steps for stage in self.stages)]

    @functools.cached_property
    def domains(self) -> tuple[str, ...]:
        return tuple(test.domains[0] for test in self.tests)

    @functools.cached_property
    def trained(self) -> np.ndarray:
        """Whether each stage trains on each domain [S, D], for `cljax.metrics`."""
        found = np.zeros((len(self.stages), len(self.tests)), bool)
        places = {name: place for place, name in enumerate(self.domains)}
        for row, stage in zip(found, self.stages, strict=True):
            row[[places[name] for name in stage.domains]] = True
        return found

    def met(self, stages: int) -> np.ndarray:
        """Whether each domain has been trained on, once so many stages have begun [D]."""
        return self.trained[:stages].any(0) | np.isin(self.domains, self.learnt)

    def tested(self, stages: int) -> list[int]:
        """The domains that are tested once so many stages have ended.

        Whatever `test_on` says, one that no stage trains on is tested at the end.
        """
        if self.test_on == "all":
            return list(range(len(self.tests)))
        chosen = self.trained[max(stages - 1, 0) : stages].any(0)
        if self.test_on == "seen":
            chosen = self.met(stages)
        if stages == len(self.stages):
            chosen = chosen | ~self.trained.any(0)
        return np.flatnonzero(chosen).tolist()

    def iterate(self, feed: Feed) -> Iterator[Tree]:
        """A stage's or a test's data, step by step, for a loop of your own."""
        inputs, views = jax.device_put((self.inputs(), self.numbering.views()))
        for step in range(feed.steps):
            yield fetch(inputs, views, jax.tree.map(lambda a: a[0], feed.plan(step, step + 1)))


@jax.jit
def fetch(inputs: Array | None, views: Array | None, plan: Tree) -> Tree:
    """The data that a plan refers to."""
    if inputs is None:
        return plan

    def read(batch: Batch) -> Batch:
        rows, view = batch.x[..., 0], batch.x[..., 1]
        x = inputs.at[rows].get(mode="promise_in_bounds")
        if views is not None:
            # Whole rows first, and unsigned places that need no wrapping: a CPU gathers far faster.
            flat = jax.lax.optimization_barrier(x.reshape(*rows.shape, math.prod(inputs.shape[1:])))
            places, is_inside = (
                table.at[view].get(mode="promise_in_bounds")
                for table in (
                    jnp.maximum(views, 0).astype(jnp.uint32),
                    (views >= 0).astype(x.dtype),
                )
            )
            flat = jnp.take_along_axis(flat, places, -1, mode="promise_in_bounds")
            x = (flat * is_inside).reshape(x.shape)
        return replace(batch, x=x)

    return map_batches(read, plan)


def _kind(data: Dataset) -> str:
    targets = "" if data.targets is None else f" with {data.targets.shape[1]} targets"
    return f"{data.x.dtype} {data.x.shape[1:]}{targets}"
