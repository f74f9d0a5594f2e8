"""What a model is made of, and how that becomes a header and arrays, and comes back."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any

import jax
import numpy as np

from cljax import frozen
from cljax.checks import InputError
from cljax.data import Schema
from cljax.io import checkpoints
from cljax.io.stored_models import Json
from cljax.model import building, encoding
from cljax.model.spec import Spec
from cljax.types import Batch, State

_POSITION = ("seed", "stages", "steps", "solved")


@dataclass(frozen=True, kw_only=True, eq=False)
class Snapshot:
    """The part of a `Trained` that its file holds.

    Attributes:
        stages, steps: How many it has taken. With the seed, they decide its next random draws.
        solved: Whether the state is ready to predict.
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
    early: Batch | None = field(default=None, repr=False)
    support: Batch | None = field(default=None, repr=False)
    support_names: tuple[str, ...] = ()
    transductive: bool = False
    encoder: Any = None


def taken_apart(model: Snapshot) -> tuple[Json, dict[str, np.ndarray]]:
    """Of an encoder, the header holds only the record. The arrays hold no frozen weights."""
    header = {name: getattr(model, name) for name in _POSITION}
    header |= {"spec": asdict(model.spec), "schema": model.schema.to_json()}
    header |= {"support_names": model.support_names, "transductive": model.transductive}
    state = checkpoints.flat(jax.device_get(frozen.stripped(model.state)))
    arrays = {f"state/{name}": array for name, array in state.items()}
    for name in ("early", "support"):
        if (rows := getattr(model, name)) is not None:
            arrays |= {f"{name}/x": rows.x, f"{name}/y": rows.y}
    return header, arrays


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
    if encoder and encoder != spec.general("encoder"):
        found["encoder"] = encoding.found_again(where, schema.encoder, encoder)
        schema = replace(schema, encoder=found["encoder"].record)
        spec = spec.with_settings({"encoder": found["encoder"].name})
    stored = {name.removeprefix("state/"): array for name, array in arrays.items()}
    state = checkpoints.filled(building.state_template(spec, schema), stored)
    for name in ("early", "support"):
        if f"{name}/x" in arrays:
            y = arrays[f"{name}/y"]
            found[name] = Batch(x=arrays[f"{name}/x"], y=y, mask=np.ones(len(y), bool))
    found["support_names"] = tuple(header.get("support_names", ()))
    found["transductive"] = header.get("transductive", False)
    return found | {"spec": spec, "schema": schema, "state": jax.device_put(frozen.restored(state))}
