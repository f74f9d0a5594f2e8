"""Takes a learner through a few rows at a time, by programs that do not depend on how many.

They are the programs of a whole stream's loop, with the rows themselves in place of a plan.
Nothing here changes the state that it is given.
"""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cljax import frozen
from cljax.engine import programs
from cljax.engine.divergence import NonFiniteLoss
from cljax.engine.evaluation import Judge
from cljax.engine.programs import Context, Shared
from cljax.types import Array, Batch, Learner, Stage, State, Tree, no_hook

_NO_JUDGE = Judge()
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
        steps, shared = self.steps_for(len(rows.y)), _shared(state)
        state = frozen.stripped(state) if shared.weights else state
        context_at = functools.partial(self._context, *position, steps * epochs)

        def epoch(number: int) -> np.ndarray:
            if not shuffle or len(rows.y) == 1:
                return np.arange(len(rows.y))
            return np.random.default_rng([self.seed, position[0], number]).permutation(len(rows.y))

        def hook(program: Callable[..., Tree], state: State, step: int) -> State:
            if not self.hooks or getattr(self.learner, program.__name__) is no_hook:
                return state
            return _jitted(program)(shared, state, context_at(step), self._sample(rows, first))[0]

        first = epoch(0)
        state = hook(programs.begin_stage, state, 0)
        for number in range(epochs):
            order = epoch(number) if number else first
            for start, counted, plans in self._chunks(shared, rows, order):
                context = context_at(number * steps + start)
                fresh = plans.mask & (number == 0) if self.learner.asks_fresh else None
                state, is_finite = _train(counted, state, context, plans, fresh)
                if not np.asarray(is_finite):
                    raise NonFiniteLoss("the loss is not finite: give a lower learning_rate")
        if self.hooks and self.learner.review:
            context = context_at(steps * epochs)
            total = _jitted(programs.review_start)(shared, state, context)
            for start, counted, plans in self._chunks(shared, rows, first):
                arguments = total, context_at(start), plans, state
                total = _jitted(programs.review_add)(counted, *arguments)
            state, _ = _jitted(programs.review_finish)(shared, state, context, total)
        state = hook(programs.end_stage, state, steps * epochs)
        return frozen.restored(state, shared.weights) if shared.weights else state

    def _context(self, stage: int, start: int = 0, steps: int = 1, step: int = 0) -> Context:
        index, first, length, taken = map(np.int32, (stage % 2**31, start % 2**31, steps, step))
        position = Stage(index=index, start=first, steps=length, step=taken)
        seed: Any = np.uint32(self.seed)
        return Context(recipe=self.recipe, views=None, seed=seed, stage=position, judge=_NO_JUDGE)

    def _chunks(
        self, shared: Shared, rows: Batch, order: np.ndarray
    ) -> Iterator[tuple[int, Shared, Batch]]:
        """A pass in calls of one shape: each one's first step, its count, and its batches."""
        steps, room = self.steps_for(len(order)), max(_ROWS_IN_A_CALL // self.batch_size, 1)
        for start in range(0, steps, room):
            count: Any = np.int32(min(room, steps - start))
            counted = Shared(inputs=None, weights=shared.weights, count=count)
            yield start, counted, self._batches(rows, order, start, room)

    def _batches(self, rows: Batch, order: np.ndarray, start: int, count: int) -> Batch:
        places, mask = _places(len(order), self.batch_size, start, count)
        chosen = order[places]
        return Batch(x=rows.x.take(chosen, 0), y=rows.y.take(chosen, 0), mask=mask)

    def _sample(self, rows: Batch, order: np.ndarray) -> Batch:
        """The batches that a hook gets."""
        count = self.steps_for(len(order))
        if self.learner.hook_padding:
            room = self.steps_for(_ROWS_IN_A_HOOK)
            while room < count:
                room *= 4
            count = room
        return self._batches(rows, order, 0, min(count, self.steps_for(self.learner.hook_size)))


@functools.lru_cache(maxsize=4)  # Rows that come one at a time always ask for the same.
def _places(rows: int, size: int, start: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The rows and masks of batches [count, size], which share any shortfall.

    Those past the end are empty.
    """
    steps = -(-rows // size)
    ends = np.minimum(start + np.arange(count + 1), steps) * rows // steps
    places = ends[:-1, None] + np.arange(size)
    return places % rows, places < ends[1:, None]


_jitted = functools.cache(jax.jit)


@jax.jit
def _train(shared: Shared, *arguments: Tree) -> tuple[State, Array]:
    """`programs.train`, and whether its losses and the weights that it ends with are finite."""
    state, info = programs.train(shared, *arguments)
    checked = [info["loss"], *jax.tree.leaves(state.params)]
    return state, jnp.stack([jnp.isfinite(each).all() for each in checked]).all()


def _shared(state: Tree) -> Shared:
    return Shared(inputs=None, weights=frozen.weights_by_hash(state))
