"""The table in which every command shows results, and the way in which a cell writes a figure.

This module does not import JAX.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from tabulate import tabulate


@dataclass(frozen=True)
class Table:
    """Cells under a header, and a caption that says how to read them.

    Attributes:
        levels: The header as several rows, for a format that can join columns under one heading.
        records: The numbers behind the cells, for a spreadsheet.
    """

    header: Sequence[str]
    rows: Sequence[Sequence[Any]]
    caption: str = ""
    levels: Sequence[Sequence[str]] = ()
    records: Sequence[dict[str, Any]] = ()

    def for_terminal(self) -> str:
        """A heading breaks at its commas, so that a paper's table fits a screen."""
        header = [heading.replace(", ", ",\n") for heading in self.header]
        return f"{Table(header, self.rows).laid_out('simple')}\n\n{self.caption}"

    def laid_out(self, form: str, align: str = "right") -> str:
        """In one of tabulate's forms. The first column, which names the rows, is to the left."""
        alignments = ["left"] + [align] * (len(self.header) - 1)
        return tabulate(self.rows, self.header, form, disable_numparse=True, colalign=alignments)


def cell(
    mean: float, spread: float = math.nan, *, in_percent: bool = True, signed: bool = False
) -> str:
    """A figure and its spread. Whichever is NaN is left out.

    >>> cell(0.5, 0.0125), cell(0.5, in_percent=False, signed=True), cell(math.nan)
    ('50.00 ± 1.25', '+0.5', '')
    """
    if math.isnan(mean):
        return ""
    scale, form = (100, ".2f") if in_percent else (1, ".4g")
    text = format(scale * mean, f"+{form}" if signed else form)
    return text if math.isnan(spread) else f"{text} ± {scale * spread:{form}}"


def deviation(per_seed: ArrayLike) -> float:
    """The sample standard deviation, which is NaN for one seed."""
    values = np.array(per_seed, float)
    return float(values.std(ddof=1)) if len(values) > 1 else math.nan


def over_seeds(per_seed: ArrayLike, *, in_percent: bool = True) -> str:
    """A mean, with the standard deviation if there are several seeds."""
    scale = 100 if in_percent else 1
    mean = np.mean(scale * np.array(per_seed, float)) / scale  # So that a tie rounds in percent.
    return cell(mean, deviation(per_seed), in_percent=in_percent)


def untested(results: dict[str, Any]) -> list[str]:
    """The domains of a `results.json` whose figures would count examples that were learnt.

    Results that do not list them say only that there are some, so then any trained one may be.
    """
    possible = results["domains"] if results.get("tested_on") == "train" else []
    trained = {name for stage in results["stage_domains"] for name in stage}
    return [name for name in results.get("untested", possible) if name in trained]
