"""The number of each format that cljax stores, and the one check of a stored file against it.

A release opens every earlier format. Raise a number when a file changes in a way that the last
release would misread, and add the step from the old format to `migrations`.
"""

from typing import Any

from cljax.checks import InputError

FORMATS = {
    "checkpoint": 3,
    "encoder": 1,
    "export": 1,
    "feature cache": 1,
    "grid": 1,
    "ledger": 1,
    "model": 2,
    "prepared data": 1,
    "reproduce entry": 1,
    "results": 2,
    "run": 2,
    "schema": 2,
    "tests": 2,
}


def check_format(kind: str, number: Any, where: object) -> int:
    """A stored format's number, unless this release cannot open it.

    Args:
        kind: One of `FORMATS`.
        where: What an error calls the file.
    """
    try:
        number = int(number)
    except (TypeError, ValueError):
        raise InputError(f"{where} has no format number, so it is damaged: restore it") from None
    if number > FORMATS[kind]:
        raise InputError(f"{where} has format {number}: upgrade cljax to open it")
    return number
