"""Pretrained image and text encoders in plain JAX, a cache for their features, and LoRA."""

from cljax.encoders.feature_cache import cached
from cljax.encoders.interface import Encoder
from cljax.encoders.low_rank import lora
from cljax.encoders.pretrained import from_record, load
from cljax.encoders.user_function import from_function

__all__ = ["Encoder", "cached", "from_function", "from_record", "load", "lora"]
