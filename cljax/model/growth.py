"""Makes and enlarges a model's state, so that it has room for all of a schema."""

from dataclasses import replace
from typing import TypeVar

import jax
import numpy as np
from jax.nn import softmax

from cljax import frozen, plugins
from cljax.checks import InputError
from cljax.data import Schema
from cljax.methods.registry import method_named
from cljax.model import building
from cljax.model.spec import Spec
from cljax.types import State

S = TypeVar("S", bound=Spec)


def with_room(spec: S, schema: Schema) -> S:
    """The spec of a first state that is given a few rows at a time, and so will meet classes."""
    classes = 0 if building.in_numpy(spec, schema) else len(schema.class_names)
    return replace(spec, spare_outputs=_room_for(classes) - classes if classes else 0)


def initial(spec: Spec, schema: Schema, seed: int) -> State:
    return building.piecemeal(spec, schema, seed).init(building.example_of(spec, schema))


def grown(
    spec: S, old: Schema, new: Schema, state: State, seed: int, *, spare_classes: bool
) -> tuple[S, State]:
    """A state of `spec` and the schema `old`, with room for the classes and features of `new`.

    Args:
        spare_classes: Whether to leave room for classes that come later still.
    """
    inputs, outputs = building.inputs_of(spec, old), building.outputs_of(spec, old)
    known, classes = building.needed_outputs(spec, old), building.needed_outputs(spec, new)
    wider, more = max(inputs, new.shape[-1]), max(outputs, classes)
    if not building.in_numpy(spec, new):  # Each new shape compiles the learner again.
        wider = _room_for(wider) if wider > inputs else wider
        more = _room_for(more) if more > outputs and spare_classes else more
    later = replace(spec, spare_inputs=wider - new.shape[-1], spare_outputs=more - classes)
    start = state
    if spec.needs.optimizer and known < min(classes, outputs):
        # Gradient descent teaches a spare output that it is never right, so a class gets it anew.
        start = _cut_to(building.state_template(replace(spec, spare_outputs=0), old), state)
    elif (wider, more) == (inputs, outputs):
        return later, state
    try:
        found = building.piecemeal(later, new, seed).grow(start, initial(later, new, seed))
        if spec.code and spec.family == "stream" and new.class_names:
            _check_kept((spec, old, state), (later, new, found))
    except Exception as error:  # A user's model may fail in any way on inputs of a new width.
        if not spec.code or isinstance(error, MemoryError):
            raise
        cause = " ".join(str(error).split())[:200]
        remedy = "name the new columns in --ignore-columns" if wider > inputs else "leave them out"
        raise InputError(
            f"{spec.code[-1]} cannot grow to {new.shape[-1]} features and {classes} classes "
            f"({cause}): {remedy}, or train again on all the data"
        ) from error
    return later, found


def with_next_stage(
    spec: S, schema: Schema, state: State, seed: int, stages: int
) -> tuple[S, State]:
    """Rows may come any number of times, so a method that counts stages gets room by doubling."""
    is_told = spec.code and plugins.takes(method_named(spec.method).load(), "stage")
    if stages < spec.stage_count or not is_told:
        return spec, state
    later = spec.with_stages(2 * stages)
    return later, building.piecemeal(later, schema, seed).grow(state, initial(later, schema, seed))


def _room_for(count: int) -> int:
    """Powers of two, then sixteens, then eighths of the whole, so that growth rarely compiles."""
    power = 2 ** max(count - 1, 1).bit_length()
    step = max(16, power // 16)
    return min(power, -(-count // step) * step)


def _cut_to(template: State, state: State) -> State:
    def corner(array: jax.Array, shape: jax.ShapeDtypeStruct) -> np.ndarray:
        return np.asarray(array)[tuple(map(slice, shape.shape))]

    cut = jax.tree.map(corner, frozen.stripped(state), template)
    return frozen.restored(cut, frozen.weights_by_hash(state))


def _check_kept(before: tuple[Spec, Schema, State], after: tuple[Spec, Schema, State]) -> None:
    """That a user's model has an output for each class, and answers for old inputs as it did."""
    old, new = before[1], after[1]
    x = np.zeros((4, *old.shape), old.dtype)
    if old.shape != new.shape:
        noise = np.random.default_rng(0).normal(size=x.shape).astype(np.float32)
        x = np.clip(old.units.centre + old.units.scale * noise, *old.units.scaling()[2:4])

    def outputs(spec: Spec, schema: Schema, state: State) -> np.ndarray:
        predict = jax.jit(building.final_learner(spec, schema).predict)
        inputs = schema.filled(schema.widened(x))
        return np.asarray(predict(jax.random.key(0), state, inputs).outputs)

    now = outputs(*after)
    if now.shape[2] < len(new.class_names):
        raise ValueError(f"it gives {now.shape[2]} outputs")
    if old.shape != new.shape:
        known = len(old.class_names)
        then, since = (softmax(each[..., :known], axis=2) for each in (outputs(*before), now))
        if not np.allclose(then, since, atol=0.05):
            raise ValueError("it would answer differently for the rows that it has learnt")
