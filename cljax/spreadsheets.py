"""Keeps a user's words from being run by a spreadsheet."""

import re

_NUMBER = r"[-+]\d+(\.\d+)?"


def inert(text: str) -> str:
    """Text that a spreadsheet would take for a formula gets a leading apostrophe.

    >>> inert("=1+1"), inert("-1"), inert("cat")
    ("'=1+1", '-1', 'cat')
    """
    is_formula = text.lstrip().startswith(tuple("=+-@")) and not re.fullmatch(_NUMBER, text)
    return f"'{text}" if is_formula else text
