"""The report as one HTML file, which loads nothing and runs no script."""

import base64
import json
from collections.abc import Sequence
from importlib import resources

import jinja2

from cljax.reporting.comparison import Table
from cljax.reporting.finished import Finished


def page(
    runs: Sequence[Finished],
    table: Table,
    warnings: Sequence[str],
    pictures: dict[str, tuple[str, bytes]],
) -> str:
    """`pictures` holds a caption and a PNG for each figure."""
    columns = [_settings(run) for run in runs]
    names = dict.fromkeys(name for column in columns for name in column)
    rows = [[name, *(column.get(name, "") for column in columns)] for name in names]
    source = resources.files("cljax.reporting").joinpath("page.html").read_text("utf-8")
    return jinja2.Template(source, autoescape=True, keep_trailing_newline=True).render(
        table=table,
        warnings=warnings,
        pictures=pictures,
        settings=(["", *(run.name for run in runs)], rows),
        base64=base64.b64encode,
    )


def _settings(run: Finished) -> dict[str, str]:
    results = run.results
    values = {name: results[name] for name in ("method", "benchmark", "seeds")} | results["config"]
    values |= {"data": list(values["data"]), **results.get("versions", {})}
    return {
        n: v if isinstance(v, str) else json.dumps(v, ensure_ascii=False) for n, v in values.items()
    }
