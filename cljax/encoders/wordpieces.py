"""Turns texts into token ids, and packs several texts into each row of a batch."""

import hashlib
import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import tokenizers

from cljax.checks import InputError
from cljax.encoders.hub import Repository, damaged, read_json
from cljax.encoders.pooling import Pooling

PADDING = -1
"""The id that fills a row after its tokens. It is no token, so no text can be mistaken for it."""

_SHORTEST_ROW = 64
_TOKENS_A_SLOT = 4
"""A row of T tokens holds at most T / 4 texts."""


class Tokenizer:
    """A checkpoint's tokenizer.json, set to cut texts at `max_tokens` and never to pad.

    Attributes:
        spec: The file's text with those settings, which the `tokenizers` library loads as it is.
        settings: Everything that decides the ids, as JSON.
    """

    def __init__(self, repository: Repository, max_tokens: int, lower_case: bool) -> None:
        path = repository.required("tokenizer.json")
        spec = read_json(path)
        cut = {"max_length": max_tokens, "direction": "Right", "strategy": "LongestFirst"}
        try:
            spec |= {"padding": None, "truncation": cut | {"stride": 0}}
            if lower_case:
                steps = filter(None, [{"type": "Lowercase"}, spec.get("normalizer")])
                spec["normalizer"] = {"type": "Sequence", "normalizers": list(steps)}
            self.spec = json.dumps(spec, ensure_ascii=False)
            loaded: Any = tokenizers.Tokenizer.from_str(self.spec)
            # From version 1.0, a tokenizer must be compiled before it encodes.
            self._tokenizer = loaded.compile() if hasattr(loaded, "compile") else loaded
        except Exception as error:  # The library raises plain Exceptions.
            raise damaged(path, error) from error
        self.vocabulary: int = self._tokenizer.get_vocab_size()
        self.max_tokens = max_tokens
        self.settings = {
            "tokenizer_sha256": hashlib.sha256(path.read_bytes()).hexdigest(),
            "max_tokens": max_tokens,
            "lower_case": lower_case,
        }

    def __call__(self, texts: Sequence[str]) -> list[Sequence[int]]:
        return [encoding.ids for encoding in self._tokenizer.encode_batch(list(texts))]


def read_sentence_settings(repository: Repository) -> tuple[dict[str, Any], Pooling | None]:
    """What sentence-transformers' files say: the tokenizer's settings, and the pooling.

    The pooling is "mean" without such files, and None if it is of a kind that is not offered.
    """
    modules = repository.optional("modules.json")
    if not modules:
        return {}, "mean"
    folders = {module["type"].rpartition(".")[2]: module["path"] for module in modules}
    if others := sorted(folders.keys() - {"Transformer", "Pooling", "Normalize"}):
        raise InputError(
            f"{repository.name} has a {others[0]} module after its transformer, which is not "
            "supported: wrap it with encoders.from_function"
        )
    settings = repository.optional("sentence_bert_config.json") or {}
    if not settings.get("max_seq_length"):
        tokenizer = repository.optional("tokenizer_config.json") or {}
        settings["max_seq_length"] = tokenizer.get("model_max_length")
    stated = read_json(repository.required(f"{folders['Pooling']}/config.json"))
    modes = [key for key, on in stated.items() if key.startswith("pooling_mode_") and on]
    mode = stated.get("pooling_mode") or "+".join(modes).removeprefix("pooling_mode_")
    known: dict[str, Pooling] = {
        "cls": "class",
        "cls_token": "class",
        "mean": "mean",
        "mean_tokens": "mean",
    }
    return settings, known.get(str(mode))


def packed(lengths: Sequence[int]) -> dict[int, list[list[int]]]:
    """Shares texts out among rows, so that hardly any work is spent on padding.

    Rows have 64 tokens, or the next power of two for a longer text. The longest text is placed
    first, and each goes to the fullest row that has room for it (best-fit decreasing).

    Returns:
        For each length of row, the rows, as lists of indices into `lengths`.
    """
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
            row, length = [], max(_SHORTEST_ROW, 1 << (need - 1).bit_length())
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
