"""Data sets, the domains that scenarios make of them, and streams of batches or episodes."""

from cljax.data.batches import batch_stream
from cljax.data.datasets import Dataset, Domain, dataset, with_validation
from cljax.data.episodes import episode_stream
from cljax.data.hosting import on_host
from cljax.data.scenarios import permuted, rotated, split, whole
from cljax.data.sources import aligned, load
from cljax.data.streams import Stream

__all__ = [
    "Dataset",
    "Domain",
    "Stream",
    "aligned",
    "batch_stream",
    "dataset",
    "episode_stream",
    "load",
    "on_host",
    "permuted",
    "rotated",
    "split",
    "whole",
    "with_validation",
]
