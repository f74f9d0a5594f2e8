"""Banking77 as a user would meet it, through the commands and at `ranpac`'s defaults.

python -m benchmarks.weekly --data-dir DIR

Seven processes each learn 11 new intents, and each week's files and the run before are then
deleted. Three further runs each leave out 11 intents at random, for the novelty score to find.
"""

import argparse
import csv
import json
import shutil
import tempfile
from collections.abc import Collection
from pathlib import Path

import numpy as np
from sklearn.metrics import roc_auc_score

from benchmarks import common
from cljax.data.schema.inputs import TEXT_ENCODER

START = ("--method", "ranpac", "--encoder", TEXT_ENCODER)


def rows_of(path: Path) -> list[dict[str, str]]:
    with path.open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def learn(bank: Path, intents: Collection[str], out: Path, *flags: object) -> None:
    folder = out.with_name(f"{out.name} data")
    folder.mkdir()
    for name in ("train.csv", "test.csv"):
        with (folder / name).open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, ["text", "category"])
            writer.writeheader()
            writer.writerows(row for row in rows_of(bank / name) if row["category"] in intents)
    common.process("-m", "cljax.train", *flags, "--data", folder, "--out", out)
    shutil.rmtree(folder)


def labelled(bank: Path, run: Path) -> list[dict[str, str]]:
    out = run.with_suffix(".csv")
    common.process("-m", "cljax.predict", run, bank / "test.csv", "--out", out)
    return rows_of(out)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", type=Path, required=True)
    bank = parser.parse_args().data_dir.resolve() / "banking77"
    truth = np.array([row["category"] for row in rows_of(bank / "test.csv")])
    intents, areas = np.unique(truth), []
    with tempfile.TemporaryDirectory() as name:
        for week, some in enumerate(np.split(intents, 7)):
            earlier, run = Path(name, f"week {week}"), Path(name, f"week {week + 1}")
            learn(bank, set(some), run, *(("--from", earlier) if week else START))
            shutil.rmtree(earlier, ignore_errors=True)
        accuracy = np.mean([row["prediction"] for row in labelled(bank, run)] == truth)
        metrics = json.loads((run / "results.json").read_bytes())["metrics"]
        for seed in range(3):
            known = np.random.default_rng(seed).permutation(intents)[11:]
            learn(bank, set(known), run := Path(name, f"draw {seed}"), *START)
            novelty = [float(row["novelty"]) for row in labelled(bank, run)]
            areas.append(roc_auc_score(~np.isin(truth, known), novelty))
            shutil.rmtree(run)
    figures = {
        "Accuracy on all 77 intents after the seventh week": f"{100 * accuracy:.2f}%",
        "Forgetting over those weeks": f"{100 * metrics['forgetting']['mean']:.2f} points",
        "AUROC of the novelty score for 11 unseen intents, and its three draws": (
            f"{np.mean(areas):.3f} ({', '.join(f'{area:.3f}' for area in areas)})"
        ),
    }
    common.save(
        "weekly", [common.shown(figure=name, value=value) for name, value in figures.items()]
    )


if __name__ == "__main__":
    main()
