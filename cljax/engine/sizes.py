"""The shapes of a run's state, found without allocating it: whether it fits, and must grow."""

import math
from typing import Any

import jax

from cljax import frozen
from cljax.buffers import Buffer
from cljax.data.limits import require_room
from cljax.engine.history import Run
from cljax.types import State, Tree, map_batches

_PLAN_BYTES = 13
"""For each example of a chunk: its row, view, label and mask."""
_TEST_BYTES = 4000
"""For what one test of one domain finds, as Python's objects."""


def check_batch(run: Run, stage: int) -> None:
    """Refuses a batch that cannot fit, before anything is planned."""
    feed, example = run.stream.stages[stage], run.stream.numbering.datasets[0].x[0]
    each = _PLAN_BYTES * feed.chunk + 4 * example.size
    require_room(feed.step_size * each, f"a batch of {feed.step_size:,}")


def check_tests(run: Run) -> None:
    """Refuses a run whose findings cannot fit, before it trains."""
    stream = run.stream
    cells = len(stream.stages) * len(stream.tests) if run.every_stage else 0
    share = {"all": 1, "seen": 0.5, "current": 0.02}[stream.test_on]
    remedy = "use fewer stages" if stream.test_on == "current" else "give --test-on current"
    require_room(
        _TEST_BYTES * share * cells, f"the record of {len(stream.stages):,} stages", remedy
    )


def check_state(stacked: State) -> None:
    """Refuses a state that cannot fit, given a group's shapes, before anything is compiled."""
    size = sum(math.prod(x.shape[1:]) * x.dtype.itemsize for x in jax.tree.leaves(stacked))
    require_room(2 * size, "the state")  # The host keeps a copy, to save and to trace a fault from.


def state_shapes(run: Run, stage: int) -> State:
    """The shapes and dtypes of a stage's state, without its frozen weights."""
    stream = run.stream
    example = stream.numbering.datasets[0].x[0]

    def fetched(batch: Any) -> Any:
        x = jax.ShapeDtypeStruct((*batch.mask.shape, *example.shape), example.dtype)
        return type(batch)(x=x, y=batch.y, mask=batch.mask)

    plan = jax.tree.map(lambda leaf: leaf[0], stream.stages[stage].plan(0, 1))
    return _init.eval_shape(run.recipes[stage], run.stage(stage), map_batches(fetched, plan))


def has_more_classes(run: Run, stage: int, stacked: State) -> bool:
    """Whether a stage's learner needs a larger state than some runs have, with the same memory."""
    if run.stream.episodic:
        return False
    old = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype), stacked)
    new = state_shapes(run, stage)
    if len({(jax.tree.structure(state), *_capacities(state)) for state in (old, new)}) > 1:
        return False
    pairs = zip(jax.tree.leaves(old), jax.tree.leaves(new), strict=True)
    gains = [b - a for x, y in pairs for a, b in zip(x.shape, y.shape, strict=False)]
    return any(gains) and min(gains) >= 0


@jax.jit  # So that equal recipes share a trace.
def _init(recipe: Any, stage: Any, data: Tree) -> State:
    return frozen.stripped(recipe(stage).init(jax.random.key(0), data))


def _capacities(state: State) -> list[int]:
    nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, Buffer))
    return [node.capacity for node in nodes if isinstance(node, Buffer)]
