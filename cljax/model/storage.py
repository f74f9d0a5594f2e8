"""What a model is made of, and how that becomes a header and arrays, and comes back."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any

import jax
import numpy as np

from cljax import frozen
from cljax.checks import InputError
from cljax.data import Schema
from cljax.engine.history import Run
from cljax.io import checkpoints, closed_form_states
from cljax.io.stored_models import Json
from cljax.methods.closed_form import packing
from cljax.model import building, encoding, growth
from cljax.model.examples import Examples
from cljax.model.ledger import Ledger
from cljax.model.spec import Spec
from cljax.types import Batch, State

_POSITION = ("seed", "stages", "steps", "solved")


@dataclass(frozen=True, kw_only=True, eq=False)
class Snapshot:
    """The part of a `Trained` that its file holds.

    Attributes:
        stages, steps: How many it has taken. With the seed, they decide its next random draws.
        solved: Whether the state is ready to predict.
        ledger: Which examples it has learnt, if it can subtract them.
        early: The rows so far, while they are too few to have settled the schema's units.
        support, support_names, transductive: What an episodic model has been adapted to.
        encoder: The one that the schema records, if it is not to be opened from that record.
    """

    spec: Spec
    schema: Schema
    state: State = field(repr=False)
    seed: int = 0
    stages: int = 0
    steps: int = 0
    solved: bool = False
    ledger: Ledger = field(default_factory=Ledger, repr=False)
    early: Examples | None = field(default=None, repr=False)
    support: Batch | None = field(default=None, repr=False)
    support_names: tuple[str, ...] = ()
    transductive: bool = False
    encoder: Any = None

    @property
    def in_numpy(self) -> bool:
        return building.in_numpy(self.spec, self.schema)

    def start_of(self, run: Run) -> State:
        """Its state, in the form that a run which goes on from it takes."""
        return packing.to_device(self.state) if self.in_numpy and not run.in_numpy else self.state


def taken_apart(model: Snapshot) -> tuple[Json, dict[str, np.ndarray]]:
    """Of an encoder, the header holds only the record. The arrays hold no frozen weights."""
    header = {name: getattr(model, name) for name in _POSITION}
    header |= {"spec": asdict(model.spec), "schema": model.schema.to_json()}
    header |= {"support_names": model.support_names, "transductive": model.transductive}
    arrays = {f"state/{name}": array for name, array in state_arrays(model).items()}
    if model.early is not None:
        arrays |= {f"early/{name}": array for name, array in vars(model.early).items()}
    if model.support is not None:
        arrays |= {"support/x": model.support.x, "support/y": model.support.y}
    return header, arrays | model.ledger.to_arrays()


def state_arrays(model: Snapshot) -> dict[str, np.ndarray]:
    if model.in_numpy:
        return packing.to_arrays(model.state)
    return checkpoints.flat(jax.device_get(frozen.stripped(model.state)))


def state_of(spec: Spec, schema: Schema, arrays: dict[str, np.ndarray]) -> State:
    """The inverse of `state_arrays`. It also takes a checkpoint's."""
    if building.in_numpy(spec, schema):
        fresh = growth.initial(spec, schema, 0)
        return packing.from_arrays(closed_form_states.migrated(arrays), fresh)
    state = checkpoints.filled(building.state_template(spec, schema), arrays)
    return jax.device_put(frozen.restored(state))


def put_together(
    where: object, header: Json, arrays: dict[str, Any], *, allow_import: bool, encoder: Any
) -> dict[str, Any]:
    """The fields of a `Snapshot`. `cljax.load_run` describes the keywords."""
    try:
        spec = Spec.stored(where, header["spec"], allow_import=allow_import)
        schema = Schema.from_json(header["schema"])
        found = {name: header[name] for name in _POSITION}
    except (KeyError, TypeError) as error:
        raise InputError(f"{where} is damaged ({error}): restore it") from error
    # A run's own flag may be a relative path, where its record has the whole one.
    if encoder and encoder != (schema.encoder or {}).get("name"):
        found["encoder"] = encoding.found_again(where, schema.encoder, encoder)
        schema = replace(schema, encoder=found["encoder"].record)
        spec = spec.with_settings({"encoder": found["encoder"].name})
    stored = {name.removeprefix("state/"): array for name, array in arrays.items()}
    found["state"], found["ledger"] = state_of(spec, schema, stored), Ledger.from_arrays(arrays)
    if "early/x" in arrays:
        parts = (arrays.get(f"early/{name}") for name in ("x", "y", "keys", "weights"))
        found["early"] = Examples.of(*parts)  # type: ignore[arg-type]
    if "support/x" in arrays:
        y = arrays["support/y"]
        found["support"] = Batch(x=arrays["support/x"], y=y, mask=np.ones(len(y), bool))
    found["support_names"] = tuple(header.get("support_names", ()))
    found["transductive"] = header.get("transductive", False)
    return found | {"spec": spec, "schema": schema}
