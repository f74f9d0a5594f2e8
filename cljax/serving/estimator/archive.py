"""A classifier as one npz file: arrays, and a JSON header. Nothing is pickled."""

import json
from pathlib import Path
from typing import Any

import jax
import numpy as np

from cljax import encoders, frozen
from cljax.checks import InputError
from cljax.data import Schema
from cljax.data.readers.files import blaming
from cljax.experiment import build_learner
from cljax.experiment.presets import OWN_NAME
from cljax.experiment.store import checkpoints
from cljax.experiment.stored_settings import check_trusted, stored_config
from cljax.io import atomic
from cljax.serving.estimator import class_table
from cljax.serving.estimator.class_table import ClassTable
from cljax.serving.estimator.featuriser import Featuriser, as_encoder
from cljax.serving.estimator.knowledge import Knowledge
from cljax.serving.estimator.scaler import Scaler
from cljax.serving.estimator.stepper import Stepper

FORMAT = 1
_READING = ("kind", "names", "width", "gaps", "pixels")
_STEPPING = ("shape", "dtype", "classes", "outputs", "calls")


def write(path: Path, parameters: dict[str, Any], known: Knowledge) -> None:
    known.catch_up()
    reader, stepper, labels = known.featuriser, known.stepper, known.classes.labels
    _ = stepper.served  # Solved, it holds no queue of inputs, and predicts at once when loaded.
    header = {
        "parameters": parameters,
        "settings": stepper.config.settings,
        "reading": {name: getattr(reader, name) for name in _READING},
        "schema": reader.schema.to_json(),
        "encoder": reader.encoder and reader.encoder.record,
        "stepping": {name: getattr(stepper, name) for name in _STEPPING},
        "labels": list(map(class_table.to_plain, labels)) if labels.dtype == object else None,
    }
    state = checkpoints.flat(jax.device_get(frozen.stripped(stepper.state)))
    arrays = {f"state/{name}": array for name, array in state.items()}
    arrays |= {f"scaler/{name}": array for name, array in vars(known.scaler).items()}
    arrays |= dict(zip(("waiting/x", "waiting/y"), known.waiting or (), strict=False))
    arrays |= {} if labels.dtype == object else {"labels": labels}
    text = json.dumps(header, default=np.generic.item)
    with atomic.writing(path) as file:
        np.savez(file, allow_pickle=False, format=FORMAT, header=text, **arrays)


def read(path: Path, encoder: Any, allow_import: bool) -> tuple[dict[str, Any], Knowledge]:
    """A classifier's parameters and knowledge. `Classifier.load` describes the arguments."""
    remedy = "give a file that Classifier.save wrote"
    with blaming(path, remedy), np.load(path, allow_pickle=False) as stored:
        if stored["format"] > FORMAT:
            raise InputError(f"{path} has format {stored['format']}: upgrade cljax to open it")
        arrays, header = dict(stored), json.loads(stored["header"].item())

    def under(prefix: str) -> dict[str, np.ndarray]:
        return {n.removeprefix(prefix): a for n, a in arrays.items() if n.startswith(prefix)}

    def tupled(values: dict[str, Any]) -> dict[str, Any]:
        return {name: tuple(v) if isinstance(v, list) else v for name, v in values.items()}

    parameters, method = header["parameters"], header["parameters"]["method"]
    for each in (parameters, header["settings"]):
        check_trusted(path, method, each, allow_import)
    seeds = [parameters.get("random_state") or 0]
    request = {"method": method, "benchmark": OWN_NAME, "budget": "cpu", "seeds": seeds}
    config = stored_config(
        request | {"sources": ["X"], "settings": header["settings"], "sweep": {}}
    )
    stepper = Stepper(config=config, **tupled(header["stepping"]))
    template = build_learner.state_template(config, stepper.problem)
    stepper.state = jax.device_put(frozen.restored(checkpoints.filled(template, under("state/"))))
    featuriser = Featuriser(
        schema=Schema.from_json(header["schema"]),
        encoder=_encoder_of(path, header["encoder"], encoder),
        **tupled(header["reading"]),
    )
    labels = (
        arrays["labels"] if header["labels"] is None else class_table.from_plain(header["labels"])
    )
    return parameters, Knowledge(
        featuriser=featuriser,
        classes=ClassTable(labels),
        scaler=Scaler(**under("scaler/")),
        stepper=stepper,
        waiting=(arrays["waiting/x"], arrays["waiting/y"]) if under("waiting/") else None,
    )


def _encoder_of(path: Path, record: dict[str, Any] | None, given: Any) -> encoders.Encoder | None:
    if record is None:
        if given is not None:
            raise InputError(f"{path} was fitted with no encoder, so it takes none")
        return None
    if "sha256" in record and not callable(given):
        return encoders.from_record(record, given)
    if not callable(given):
        raise InputError(
            f"{path} was fitted with the function {record['name']}: pass it as encoder"
        )
    found = as_encoder(given, record["modality"], record["preprocessing"].get("image_size") or 0)
    assert found is not None
    for key in ("size", "sha256", "preprocessing", "pooling"):
        if found.record.get(key) != record.get(key):
            raise InputError(f"{found.name} is not the encoder of {path}: its {key} differs")
    return found
