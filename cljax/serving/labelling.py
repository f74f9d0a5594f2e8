"""Writes a run's predictions as a table, a batch at a time."""

import csv
import io
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from cljax.checks import InputError
from cljax.io import atomic
from cljax.serving.answering import Answer
from cljax.serving.trained import Trained
from cljax.spreadsheets import inert


def label(
    run: Trained, inputs: Sequence[Path], out: Path, warn: Callable[[str], None]
) -> tuple[int, int]:
    """Returns how many inputs were labelled, and how many could not be read."""
    count, failed, first_error = 0, 0, ""
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"cannot write to {out.parent} ({error.strerror}): change --out"
        ) from error
    with atomic.writing(out) as file:
        for batch, answer in run.predict_batches(inputs):
            for _, message in batch.errors:
                first_error, failed = first_error or message, failed + 1
                warn(message)
            if answer is not None:
                text, columns = io.StringIO(), _columns(batch.names, answer)
                rows = zip(*columns.values(), strict=True)
                csv.writer(text).writerows([*([list(columns)] if not count else []), *rows])
                # Spreadsheets need a mark to read UTF-8. A file's name may not be Unicode at all.
                marked = not count and not "".join((*batch.names, *run.class_names)).isascii()
                file.write(text.getvalue().encode("utf-8" + "-sig" * marked, "backslashreplace"))
                count += len(batch.names)
        if not count:
            raise InputError(f"no input could be labelled: {first_error or 'there are none'}")
    return count, failed


def _columns(names: Sequence[str], answer: Answer) -> dict[str, Iterable[Any]]:
    columns: dict[str, Iterable[Any]] = {"input": map(inert, names)}
    if answer.probabilities is None or answer.novelty is None:
        for index, values in enumerate(answer.values.T):
            columns[f"prediction_{index + 1}" if index else "prediction"] = map(str, values)
        return columns | dict.fromkeys(("confidence", "novelty"), [""] * len(names))
    return columns | {
        "prediction": map(inert, answer.values.tolist()),
        "confidence": map("{:.6g}".format, answer.probabilities.max(1)),
        "novelty": map("{:.6g}".format, answer.novelty),
    }
