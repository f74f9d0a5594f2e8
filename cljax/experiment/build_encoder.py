"""Opens a run's encoder, and gives it the form that `cljax.data.read` takes."""

import json
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from cljax.experiment.config import Config

if TYPE_CHECKING:
    from cljax.data.schema import Encode
    from cljax.encoders import Encoder

_OPEN: "dict[str, Encoder]" = {}


def encode_of(
    config: Config, record: dict[str, Any] | None = None, *, cache: bool = True
) -> "Encode | None":
    """What turns a run's texts or images into its learner's inputs, if it has an encoder.

    Those are cached features or, where LoRA tunes the encoder, the arrays that it takes.

    Args:
        record: A stored run's `Schema.encoder`, to reopen exactly that one.
        cache: Whether features are kept on the disk.
    """
    if not (name := config.general("encoder")):
        return None
    from cljax import encoders

    if record:
        encoder = encoder_of(record)
    else:
        pooling = config.general("pooling")
        encoder = encoders.load(
            name,
            config.general("image_size") or None,
            max_tokens=config.general("max_tokens") or None,
            pooling=None if pooling == "auto" else pooling,
            dtype=config.general("encoder_dtype"),
        )
        encoder = _OPEN.setdefault(_key(encoder.record), encoder)
    if config.general("lora_rank"):
        return _Prepare(encoder)
    return encoders.cached(encoder) if cache else encoder


def encoder_of(record: dict[str, Any]) -> "Encoder":
    """The encoder of a record. It is opened once, so that its weights are shared."""
    from cljax import encoders

    if _key(record) not in _OPEN:
        _OPEN[_key(record)] = encoders.from_record(record)
    return _OPEN[_key(record)]


def moved(record: dict[str, Any], place: str) -> dict[str, Any]:
    """The record of the same encoder, at the place where it is now."""
    from cljax import encoders

    encoder = encoders.from_record(record, place)
    return _OPEN.setdefault(_key(encoder.record), encoder).record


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
