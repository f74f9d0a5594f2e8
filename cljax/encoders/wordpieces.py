"""Turns texts into token ids, and packs several texts into each row of a batch."""

import hashlib
import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import tokenizers

from cljax.encoders.hub import Repository, damaged, read_json
from cljax.encoders.text_settings import TextSettings

PADDING = -1
"""The id that fills a row after its tokens. It is no token, so no text can be mistaken for it."""

_SHORTEST_ROW = 16
_USUAL_ROW = 64
_TOKENS_A_SLOT = 4
"""A row of T tokens holds at most T / 4 texts."""


class Tokenizer:
    """A checkpoint's tokenizer.json under its settings. It cuts long texts, and never pads.

    Attributes:
        spec: The file's text with those settings, which the `tokenizers` library loads as it is.
            The prefix is not in it.
        sha256: The hash of the checkpoint's own file.
    """

    def __init__(self, repository: Repository, settings: TextSettings) -> None:
        path = repository.required("tokenizer.json")
        spec = read_json(path)
        cut = {
            "max_length": settings.max_tokens,
            "direction": settings.cut_side.title(),
            "strategy": "LongestFirst",
            "stride": 0,
        }
        try:
            spec |= settings.tokenizer_changes | {"padding": None, "truncation": cut}
            if settings.lower_case:
                steps = filter(None, [{"type": "Lowercase"}, spec.get("normalizer")])
                spec["normalizer"] = {"type": "Sequence", "normalizers": list(steps)}
            self.spec = json.dumps(spec, ensure_ascii=False)
            loaded: Any = tokenizers.Tokenizer.from_str(self.spec)
            # From version 1.0, a tokenizer must be compiled before it encodes.
            self._tokenizer = loaded.compile() if hasattr(loaded, "compile") else loaded
        except Exception as error:  # The library raises plain Exceptions.
            raise damaged(path, error) from error
        self.vocabulary: int = self._tokenizer.get_vocab_size()
        self.sha256 = hashlib.sha256(path.read_bytes()).hexdigest()
        self._prefix = settings.prefix

    def __call__(self, texts: Sequence[str]) -> list[Sequence[int]]:
        encodings = self._tokenizer.encode_batch([self._prefix + text for text in texts])
        return [encoding.ids for encoding in encodings]


def packed(lengths: Sequence[int]) -> dict[int, list[list[int]]]:
    """Shares texts out among rows, so that hardly any work is spent on padding.

    Rows have 64 tokens, or the next power of two for a longer text. One text alone, for which
    someone may be waiting, gets 16 or 32 if it fits. The longest text is placed first, and each
    goes to the fullest row that has room for it (best-fit decreasing).

    Returns:
        For each length of row, the rows, as lists of indices into `lengths`.
    """
    shortest = _SHORTEST_ROW if len(lengths) == 1 else _USUAL_ROW
    rows: dict[int, list[list[int]]] = {}
    by_room: dict[int, list[tuple[list[int], int]]] = {}
    for text in np.argsort(lengths, kind="stable")[::-1].tolist():
        need = max(lengths[text], 1)
        room = min((room for room in by_room if room >= need), default=0)
        if room:
            row, length = by_room[room].pop()
            if not by_room[room]:
                del by_room[room]
        else:
            row, length = [], max(shortest, 1 << (need - 1).bit_length())
            room = length
            rows.setdefault(length, []).append(row)
        row.append(text)
        if len(row) < length // _TOKENS_A_SLOT:
            by_room.setdefault(room - need, []).append((row, length))
    return rows


def laid_out(texts: Sequence[Sequence[int]], length: int) -> tuple[np.ndarray, np.ndarray]:
    """One row: its ids [T], and which of them belong to the text in each slot [S, T]."""
    ids = np.full(length, PADDING, np.int32)
    members = np.zeros((length // _TOKENS_A_SLOT, length), bool)
    start = 0
    for slot, text in enumerate(texts):
        ids[start : start + len(text)] = text
        members[slot, start : start + len(text)] = True
        start += len(text)
    return ids, members
