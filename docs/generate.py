"""Fills the documentation's tables and figures from `results/`.

python -m docs.generate

A table stands between `<!-- table: NAME -->` and `<!-- end -->`. A figure is a link
to NAME.png.
"""

import json
import re
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from cljax.experiment import plots
from cljax.experiment.results_table import over_seeds
from cljax.studies.papers import paper_figures
from cljax.studies.papers.entries import Entries
from cljax.studies.papers.entry_cells import markdown, per_seed
from cljax.studies.papers.targets import TARGETS

ROOT = Path(__file__).parent.parent
RESULTS = ROOT / "results"
PAGES = [ROOT / "README.md", RESULTS / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
_AGAINST_A_COMMIT = ("earlier", "times_faster", "accuracies")
_BLOCK = re.compile(r"(<!-- table: (\S+) -->\n).*?(<!-- end -->)", re.DOTALL)


def _load(name: str) -> Any:
    return json.loads((RESULTS / f"{name}.json").read_text("utf-8"))


def _entries(target: str) -> Entries:
    return TARGETS[target].stored(RESULTS / "reproduce", "cpu")


def _runs(benchmark: str) -> str:
    """Final accuracies of the runs of `cljax.train` on one benchmark."""
    runs = [_load(f"runs/{path.stem}") for path in sorted(RESULTS.glob(f"runs/{benchmark}-*.json"))]
    by_domain = runs[0]["domains"] if all(len(run["domains"]) <= 4 for run in runs) else []
    # Those runs keep little, so their table also shows what they first learn.
    first = ["After the first stage"] if benchmark == "split-cifar100" else []
    rows = []
    for run in runs:
        accuracy = np.array(run["accuracy"])
        figures = [accuracy[:, -1, index] for index in range(len(by_domain))]
        if first:
            figures.append(accuracy[:, 1, 0])
        figures += [run["metrics"][name]["per_seed"] for name in ("average_accuracy", "forgetting")]
        label = f"`{run['method'].rpartition(':')[2]}`{_network(run['config'])}"
        cells = (over_seeds(values) or "n/a" for values in figures)
        rows.append([label, " ".join(map(str, run["seeds"])), *cells])
    header = "Method", "Seeds", *by_domain, *first, "Mean", "Forgetting"
    return markdown(header, rows)


def _network(settings: dict[str, Any]) -> str:
    if settings.get("lora_rank"):
        return ", with LoRA"
    if (network := settings.get("network", "")).startswith("resnet"):
        return f", {network} at width {settings['width']}"
    return ", linear on frozen features" if network == "linear" else ""


def _mean(target: str, key: Any, metric: str = "average_accuracy") -> str:
    return f"{per_seed(_entries(target)[key], metric).mean():.1%}"


def _headlines() -> str:
    banking = partial(_mean, "features-banking77", metric="example_accuracy")
    quantile = partial(_mean, "quantile-table-1", ("quantile", 150))
    few_shot = partial(_mean, "routed")
    electricity, peers = _load("benchmarks/drift")["rows"][0], _load("benchmarks/peers")["rows"][0]
    rows = [
        [
            "[Banking77 in 7 stages](docs/classifier-results.md): `ranpac` on a pretrained "
            "MiniLM, with no replay memory. Final accuracy over 3 seeds",
            banking("ranpac"),
            f"DER++: {banking('derpp')}. A joint linear probe: {banking('joint')}",
        ],
        [
            "[Electricity](docs/classifier-results.md#a-drifting-table): `drift` predicts each "
            "row, and then learns it. Accuracy",
            f"{electricity['drift']}%",
            f"River's ALMA: {electricity['ALMA']}% here, and 90.6% as published. The last label: "
            f"{electricity['last_label']}%",
        ],
        [
            "[Experience replay on 3 rotations of MNIST](docs/performance.md): time of the whole "
            "process",
            peers["cljax"],
            f"Avalanche: {peers['peer']}",
        ],
        [
            "[Quantile replay](docs/results.md) on rotated MNIST: accuracy on all angles, and on "
            "an unseen one, over 10 seeds",
            f"{quantile()} and {quantile('target_accuracy')}",
            "The paper: 87.1% and 60.1%",
        ],
        [
            "[VC-BML on four data sets](docs/few-shot-results.md): 5-shot accuracy from scratch, "
            "with a reduced budget and data, over 3 seeds",
            few_shot("vcbml"),
            f"MAML: {few_shot('maml')}. DPMM: {few_shot('dpmm')}",
        ],
        [
            "[Omniglot as a stream of 600 new classes](docs/long-streams.md#many-classes): "
            "accuracy of `gemcl` from scratch, with 15 drawings a class, on one seed",
            _mean("meta-continual", "gemcl"),
            f"Prototypical networks: {_mean('meta-continual', 'protonet')}",
        ],
    ]
    return markdown(("Work", "cljax", "Beside"), rows)


def table(name: str) -> str:
    kind, _, rest = name.partition("/")
    if kind == "headlines":
        return _headlines()
    if kind == "runs":
        return _runs(rest)
    if kind == "grids":
        return (RESULTS / f"{name}.md").read_text("utf-8").rstrip()
    if kind == "benchmarks":
        hidden = _AGAINST_A_COMMIT if rest == "commands" else ()
        rows = [{n: v for n, v in row.items() if n not in hidden} for row in _load(name)["rows"]]
        words = [key if key.isupper() else key.replace("_", " ").capitalize() for key in rows[0]]
        header = [each.replace("Cljax", "cljax") for each in words]
        return markdown(header, (list(row.values()) for row in rows))
    return TARGETS[name].table(_entries(name))


def filled(text: str) -> str:
    return _BLOCK.sub(lambda block: f"{block[1]}{table(block[2])}\n{block[3]}", text)


def main() -> None:
    for page in PAGES:
        text = filled(page.read_text("utf-8"))
        page.write_text(text, "utf-8")
        for name in set(re.findall(r"\]\(([\w-]+)\.png\)", text)) & TARGETS.keys():
            figure = paper_figures.FIGURES[name](_entries(name))
            (page.parent / f"{name}.png").write_bytes(plots.png(figure))


if __name__ == "__main__":
    main()
