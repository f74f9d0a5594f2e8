"""Finding where a run first held a number that is not finite.

Looking at every array after every step would slow all training. Runs are deterministic, so one
that fails is instead repeated from its last sound state, and looked at only then.
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np

from cljax.engine.loop import Group
from cljax.types import State


class NonFiniteLoss(FloatingPointError):
    """Training diverged. The message names the step, and the first array that was not finite."""


class Watch:
    """Remembers a group's latest sound states, in order to explain a later failure."""

    def __init__(self, group: Group) -> None:
        self._group, states = group, group.to_host(group.state)
        # A method may start with such numbers on purpose, such as a best loss of infinity.
        self._excused = {name for state in states for name in _not_finite(state)}
        self._sound = [record.copy() for record in group.records], states

    def look(self, group: Group | None = None) -> list[State]:
        """Host copies of the group's states, which it keeps if they are sound."""
        group = group or self._group
        states = group.to_host(group.state)
        if not any(map(self._faults, states)) and not any(r.failure for r in group.records):
            self._sound = [record.copy() for record in group.records], states
        return states

    def explain(self, index: int) -> str:
        """A run's failure, with the first array of its state that was not finite, if any was."""
        failure = self._group.records[index].failure
        found = self._first_fault(index, sys.maxsize) and self._first_fault(index, 1)
        return f"{failure}; {found}" if found else f"{failure}"

    def _first_fault(self, index: int, pace: int) -> str | None:
        replica = self._group.replica(*self._sound)
        at = replica.records[index]
        for kind, _ in replica.advance(lambda kind: pace):
            if names := self._faults(self.look(replica)[index]):
                hook = f"the {'closing' if at.ended else 'opening'} hook"
                where = {"train": f"step {at.step}", "hook": hook}.get(kind, "the solve")
                others = f" (and {len(names) - 1} more)" * (len(names) > 1)
                return (
                    f"{names[0]}{others} was first not finite after {where} of stage {at.stage + 1}"
                )
            if at.failure or kind == "test" or at.stage > self._group.records[index].stage:
                break
        return None

    def _faults(self, state: State) -> list[str]:
        return [name for name in _not_finite(state) if name not in self._excused]


def _not_finite(state: State) -> list[str]:
    return [
        jax.tree_util.keystr(path, simple=True, separator=".")
        for path, leaf in jax.tree.leaves_with_path(state)
        if jnp.issubdtype(leaf.dtype, jnp.inexact) and not np.isfinite(leaf).all()
    ]
