"""Data sets, the domains that scenarios make of them, and streams of batches or episodes."""

from cljax.data.batches import batch_stream
from cljax.data.datasets import Dataset, Domain, dataset, with_validation
from cljax.data.episodes import episode_stream
from cljax.data.hosting import on_host
from cljax.data.intake import load, read, survey
from cljax.data.scenarios import permuted, rotated, split, whole
from cljax.data.schema.schema import Schema
from cljax.data.streams import Stream

__all__ = [
    "Dataset",
    "Domain",
    "Schema",
    "Stream",
    "batch_stream",
    "dataset",
    "episode_stream",
    "load",
    "on_host",
    "permuted",
    "read",
    "rotated",
    "split",
    "survey",
    "whole",
    "with_validation",
]
