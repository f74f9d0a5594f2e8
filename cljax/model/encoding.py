"""Opens a model's encoder, and gives it the form that `cljax.data.read` takes."""

import json
import os
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from cljax.checks import InputError
from cljax.model.spec import Spec

if TYPE_CHECKING:
    from cljax.data.schema.form import Encode
    from cljax.encoders import Encoder

_OPEN: "dict[str, Encoder]" = {}


def encode_of(
    spec: Spec, record: dict[str, Any] | None = None, *, cache: bool = False
) -> "Encode | None":
    """What turns texts or images into a learner's inputs, if it has an encoder.

    Args:
        record: A stored model's `Schema.encoder`, to reopen exactly that one.
        cache: Whether features are kept on the disk.
    """
    if not (record or spec.general("encoder")):
        return None
    from cljax import encoders

    encoder = encoder_of(record) if record else opened(spec)
    if cache and not spec.tunes_encoder:
        return encoders.cached(encoder)
    return as_encode(spec, encoder)


def as_encode(spec: Spec, encoder: "Encoder") -> "Encode":
    """The encoder itself or, where the network wraps it, what makes the arrays that it takes."""
    return _Prepare(encoder) if spec.tunes_encoder else encoder


def forgetting(encode: Any) -> "Encode | None":
    """The same, for inputs that are being erased: it leaves none of them in the feature cache."""
    return _Forgetting(encode) if encode and not isinstance(encode, _Prepare) else encode


def opened(spec: Spec) -> "Encoder":
    """The encoder that a spec names."""
    from cljax import encoders

    pooling = spec.general("pooling")
    encoder = encoders.load(
        spec.general("encoder"),
        spec.general("image_size") or None,
        max_tokens=spec.general("max_tokens") or None,
        prefix=spec.general("prefix") or None,
        pooling=None if pooling == "auto" else pooling,
        dtype=spec.general("encoder_dtype"),
    )
    return _OPEN.setdefault(_key(encoder.record), encoder)


def encoder_of(record: dict[str, Any]) -> "Encoder":
    """The encoder of a record. It is opened once, so that its weights are shared."""
    from cljax import encoders

    if "sha256" not in record:
        raise InputError(
            f"the model was fitted with the function {record['name']}: pass it as encoder"
        )
    if _key(record) not in _OPEN:
        _OPEN[_key(record)] = encoders.from_record(record)
    return _OPEN[_key(record)]


def wrapped(function: Any, modality: Any, image_size: int = 0) -> "Encoder":
    """An `Encoder`, also from a function of texts or images."""
    from cljax import encoders

    if isinstance(function, encoders.Encoder):
        return function
    name = getattr(function, "__name__", type(function).__name__)
    size = image_size if modality == "image" else 0
    return encoders.from_function(function, modality=modality, name=name, image_size=size)


def found_again(where: object, record: dict[str, Any] | None, given: Any) -> "Encoder":
    """A stored model's encoder, from the folder that it has moved to, or as an object."""
    from cljax import encoders

    if record is None:
        raise InputError(f"{where} was trained with no encoder, so it takes none")
    if not callable(given):
        if "sha256" not in record:
            return encoder_of(record)
        encoder = encoders.from_record(record, os.fspath(given))
        return _OPEN.setdefault(_key(encoder.record), encoder)
    found = wrapped(given, record["modality"], record["preprocessing"].get("image_size") or 0)
    for key in ("size", "sha256", "preprocessing", "pooling"):
        if found.record.get(key) != record.get(key):
            raise InputError(f"{found.name} is not the encoder of {where}: its {key} differs")
    return found


def _key(record: dict[str, Any]) -> str:
    return json.dumps(record, sort_keys=True)


@dataclass(frozen=True)
class _Prepare:
    encoder: "Encoder"

    @property
    def modality(self) -> str:
        return self.encoder.modality

    @property
    def record(self) -> dict[str, Any]:
        return self.encoder.record

    def __call__(self, inputs: Any) -> Any:
        return self.encoder.prepare(inputs)


class _Forgetting(_Prepare):
    def __call__(self, inputs: Any) -> Any:
        from cljax.encoders import feature_cache

        features = self.encoder(inputs)
        feature_cache.forget(self.encoder, inputs)
        return features
