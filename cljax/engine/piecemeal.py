"""Takes a learner through a few rows at a time, by programs that do not depend on how many.

They are the programs of a whole stream's loop, with the rows themselves in place of a plan.
Nothing here changes the state that it is given.
"""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cljax import frozen
from cljax.engine import programs
from cljax.engine.divergence import NonFiniteLoss
from cljax.engine.evaluation import Judge
from cljax.types import Array, Batch, Learner, Stage, State, Tree, no_hook

_ROWS_IN_A_CALL = 256
_ROWS_IN_A_HOOK = 2048
"""A hook's sample is padded to so many rows, or to four times as many, and so on."""


@dataclass(frozen=True, kw_only=True)
class Piecemeal:
    """A learner, as what builds it from a `Stage`, and how it is given rows.

    Attributes:
        hooks: Whether each call to `learn` is a stage, whose boundaries the learner is told of.
    """

    recipe: Callable[[Stage], Learner]
    seed: int
    batch_size: int
    hooks: bool

    @functools.cached_property
    def learner(self) -> Learner:
        return self.recipe(Stage(index=0, start=0, steps=1, step=0))

    def init(self, data: Tree) -> State:
        """The state that a run of this seed starts from, for batches or episodes like `data`."""
        plans = jax.tree.map(lambda leaf: leaf[None], data)
        state = _jitted(programs.init)(_shared(()), self._context(0), plans)
        return jax.device_put(frozen.restored(state))

    def grow(self, old: State, fresh: State) -> State:
        arguments = frozen.stripped(old), self._context(0), frozen.stripped(fresh)
        shared = _shared(old)
        return frozen.restored(_jitted(programs.grow)(shared, *arguments), shared.weights)

    def solve(self, state: State, stage: int) -> State:
        if self.learner.solve is None:
            return state
        shared = _shared(state)
        solved = _jitted(programs.solve)(shared, frozen.stripped(state), self._context(stage))
        return frozen.restored(solved, shared.weights)

    def steps_for(self, rows: int) -> int:
        return -(-rows // self.batch_size)

    def learn(
        self, state: State, rows: Batch, position: tuple[int, int], *, epochs: int, shuffle: bool
    ) -> State:
        """The state after one stage of passes over some rows.

        Args:
            position: The stages and the steps that came before.

        Raises:
            NonFiniteLoss: If training diverges.
        """
        steps = self.steps_for(len(rows.y))
        context = self._context(*position, steps=steps * epochs)
        shared, state = _shared(state), frozen.stripped(state)

        def epoch(number: int) -> np.ndarray:
            if not shuffle or len(rows.y) == 1:
                return np.arange(len(rows.y))
            return np.random.default_rng([self.seed, position[0], number]).permutation(len(rows.y))

        first = epoch(0)
        state = self._hook(programs.begin_stage, shared, state, context, rows, first)
        for number in range(epochs):
            for start, count, plans in self._chunks(rows, epoch(number) if number else first):
                at = _at_step(context, number * steps + start)
                fresh = plans.mask & (number == 0) if self.learner.asks_fresh else None
                state, is_finite = _train(replace(shared, count=count), state, at, plans, fresh)
                if not is_finite:
                    raise NonFiniteLoss("the loss is not finite: give a lower learning_rate")
        context = _at_step(context, steps * epochs)
        if self.hooks and self.learner.review:
            total = _jitted(programs.review_start)(shared, state, context)
            for start, count, plans in self._chunks(rows, first):
                arguments = total, _at_step(context, start), plans, state
                total = _jitted(programs.review_add)(replace(shared, count=count), *arguments)
            state, _ = _jitted(programs.review_finish)(shared, state, context, total)
        state = self._hook(programs.end_stage, shared, state, context, rows, first)
        return frozen.restored(state, shared.weights)

    def _context(self, stage: int, start: int = 0, *, steps: int = 1) -> programs.Context:
        numbers = {"index": stage, "start": start, "steps": steps, "step": 0}
        position = Stage(**{name: np.int32(value % 2**31) for name, value in numbers.items()})
        seed: Any = np.uint32(self.seed)
        return programs.Context(
            recipe=self.recipe, views=None, seed=seed, stage=position, judge=Judge()
        )

    def _chunks(self, rows: Batch, order: np.ndarray) -> Iterator[tuple[int, Any, Batch]]:
        """A pass in calls of one shape: each one's first step, its steps, and their batches."""
        steps, room = self.steps_for(len(order)), max(_ROWS_IN_A_CALL // self.batch_size, 1)
        for start in range(0, steps, room):
            yield start, np.int32(min(room, steps - start)), self._batches(rows, order, start, room)

    def _batches(self, rows: Batch, order: np.ndarray, start: int, count: int) -> Batch:
        """Batches [count, batch_size], which share any shortfall. Those past the end are empty."""
        steps = self.steps_for(len(order))
        ends = np.minimum(start + np.arange(count + 1), steps) * len(order) // steps
        places = ends[:-1, None] + np.arange(self.batch_size)
        chosen = order[places % len(order)]
        return Batch(x=rows.x[chosen], y=rows.y[chosen], mask=places < ends[1:, None])

    def _hook(
        self,
        program: Callable[..., Tree],
        shared: programs.Shared,
        state: State,
        context: programs.Context,
        rows: Batch,
        order: np.ndarray,
    ) -> State:
        if not self.hooks or getattr(self.learner, program.__name__) is no_hook:
            return state
        count = self.steps_for(len(order))
        if self.learner.hook_padding:
            room = self.steps_for(_ROWS_IN_A_HOOK)
            while room < count:
                room *= 4
            count = room
        count = min(count, self.steps_for(self.learner.hook_size))
        return _jitted(program)(shared, state, context, self._batches(rows, order, 0, count))[0]


_jitted = functools.cache(jax.jit)


@jax.jit
def _train(shared: programs.Shared, *arguments: Tree) -> tuple[State, Array]:
    """`programs.train`, and whether its losses and the weights that it ends with are finite."""
    state, info = programs.train(shared, *arguments)
    checked = [info["loss"], *jax.tree.leaves(state.params)]
    return state, jnp.stack([jnp.isfinite(each).all() for each in checked]).all()


def _shared(state: Tree) -> programs.Shared:
    return programs.Shared(inputs=None, weights=frozen.weights_by_hash(state))


def _at_step(context: programs.Context, step: int) -> programs.Context:
    return replace(context, stage=replace(context.stage, step=np.int32(step))) if step else context
