"""Writes a model's predictions as a table, with one row for each input."""

import collections
import csv
import io
import re
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from cljax.checks import InputError
from cljax.data.schema.unlabelled import Inputs
from cljax.io import atomic
from cljax.model.answering import Answer
from cljax.model.trained import Trained
from cljax.spreadsheets import inert

_ROW_AND_CELL = re.compile(r"^(line|row) \d+ | has .*(?= in column )| has \d+ cells")
"""The parts that differ between the messages of rows that have one fault."""


def write(
    model: Trained, inputs: Sequence[Path], out: Path, warn: Callable[[str], None]
) -> tuple[int, int]:
    """Returns how many inputs were labelled, and how many could not be read."""
    count = 0
    first_errors: dict[str, str] = {}
    failures: collections.Counter[str] = collections.Counter()
    targets = range(2, len(model.schema.target_units) + 1)
    header = ["input", "prediction", *(f"prediction_{number}" for number in targets)]
    header += ["confidence", "novelty", "novel", "error"]
    threshold = model.novelty_threshold()
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"cannot write to {out.parent} ({error.strerror}): change --out"
        ) from error
    with atomic.writing(out) as file:
        for batch, answer in model.predict_batches(inputs):
            for note in batch.notes:
                warn(note)
            text = io.StringIO()
            table = csv.DictWriter(text, header)
            encoding = "utf-8"
            if not file.tell():
                table.writeheader()
                if not "".join((*batch.names, *model.class_names)).isascii():
                    encoding = "utf-8-sig"  # Spreadsheets need the mark to read UTF-8.
            table.writerows(_rows(model, batch, answer, header, threshold))
            file.write(text.getvalue().encode(encoding, "backslashreplace"))  # For odd file names.
            count += len(batch.names)
            for _, message in batch.errors:
                kind = _ROW_AND_CELL.sub("", message)
                first_errors.setdefault(kind, message)
                failures[kind] += 1
        for kind, message in first_errors.items():
            more = failures[kind] - 1
            warn(f"{message} (and {more:,} more like it)" if more else message)
        if not count:
            cause = next(iter(first_errors.values()), "there are none")
            raise InputError(f"no input could be labelled: {cause}")
    return count, failures.total()


def _rows(
    model: Trained, batch: Inputs, answer: Answer | None, header: list[str], threshold: float | None
) -> list[dict[str, str]]:
    """In the order of the inputs. One that could not be read has only its error."""
    rows = [{"input": inert(name)} for name in batch.names]
    for index, row in enumerate(rows):
        assert answer is not None
        if answer.probabilities is None or answer.novelty is None:
            row |= zip(header[1:], map(str, answer.values[index]), strict=False)
            continue
        value, probabilities = answer.values[index], answer.probabilities[index]
        confidence = probabilities.max()
        if model.schema.several:
            value = (model.schema.options.label_separator or ";").join(value)
            confidence = np.maximum(probabilities, 1 - probabilities).min()
        row["prediction"], row["confidence"] = inert(str(value)), f"{confidence:.6g}"
        row["novelty"] = f"{answer.novelty[index]:.6g}"
        if threshold is not None:
            row["novel"] = "true" if answer.novelty[index] > threshold else "false"
    for (name, message), place in reversed(list(zip(batch.errors, batch.places, strict=True))):
        rows.insert(place, {"input": inert(name), "error": inert(message)})
    return rows
