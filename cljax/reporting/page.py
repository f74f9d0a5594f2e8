"""The report as one HTML file, which loads nothing and runs no script."""

import base64
import json
from collections.abc import Sequence
from html import escape

from cljax.reporting.comparison import Table
from cljax.reporting.finished import Finished

_HEAD = """<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>cljax report</title>
<style>
body { font: 16px/1.5 system-ui, sans-serif; max-width: 64rem; margin: 2rem auto; padding: 0 1rem;
  color: #1c1c1c; background: white }
div { overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .3rem .8rem; border-bottom: 1px solid #ddd; text-align: right;
  white-space: nowrap }
th:first-child, td:first-child { text-align: left }
img { max-width: 100% }
.warning { background: #fff4d6; border-left: 4px solid #d99a00; padding: .4rem .8rem }
</style>
<h1>cljax report</h1>"""


def page(
    runs: Sequence[Finished],
    table: Table,
    warnings: Sequence[str],
    pictures: dict[str, tuple[str, bytes]],
) -> str:
    """`pictures` holds a caption and a PNG for each figure."""
    parts = [_HEAD, *(f'<p class="warning">{escape(warning)}</p>' for warning in warnings)]
    parts += [_table(*table.cells()), f"<p>{escape(table.caption)}</p>"]
    for name, (caption, content) in pictures.items():
        source = f"data:image/png;base64,{base64.b64encode(content).decode()}"
        parts += [
            f"<h2>{name.replace('-', ' ').capitalize()}</h2><p>{escape(caption)}</p>",
            f'<img alt="{escape(caption)}" src="{source}">',
        ]
    columns = [_settings(run) for run in runs]
    names = dict.fromkeys(name for column in columns for name in column)
    rows = [[name, *(column.get(name, "") for column in columns)] for name in names]
    parts += ["<h2>Settings</h2>", _table(["", *(run.name for run in runs)], rows)]
    return "\n".join(parts) + "\n</html>\n"


def _settings(run: Finished) -> dict[str, str]:
    results = run.results
    values = {name: results[name] for name in ("method", "benchmark", "seeds")} | results["config"]
    values |= {"data": list(values["data"]), **results.get("versions", {})}
    return {
        n: v if isinstance(v, str) else json.dumps(v, ensure_ascii=False) for n, v in values.items()
    }


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    def line(tag: str, cells: Sequence[str]) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    lines = [line("th", header), *(line("td", row) for row in rows)]
    return "<div><table>\n" + "\n".join(lines) + "\n</table></div>"
