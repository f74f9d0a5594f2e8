"""Weekly data as a user would meet them, through the commands and at `ranpac`'s defaults.

python -m benchmarks.weekly --data-dir DIR [--against COMMIT]

Seven processes each learn 11 new intents of Banking77, and each week's files and the run before are
then deleted. Three further runs each leave out 11 intents at random, for the novelty score to find.
Last, a week of 20 photographs is timed with empty caches, beside an earlier commit.
"""

import argparse
import csv
import json
import os
import shutil
import tempfile
from collections.abc import Collection
from pathlib import Path

import numpy as np
from sklearn.metrics import roc_auc_score

from benchmarks import common
from benchmarks.commands import trained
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


def photographs(pacs: Path, against: str, folder: Path) -> str:
    """How long a second week takes, with two new classes of 10 photographs each."""
    for week, classes in enumerate([("dog", "house"), ("giraffe", "guitar")]):
        for name in classes:
            (folder / f"week{week}" / name).mkdir(parents=True)
            for path in sorted((pacs / "photo" / name).glob("*.jpg"))[:10]:
                shutil.copy(path, folder / f"week{week}" / name)
    hub = os.environ.get("HF_HOME", str(Path.home() / ".cache/huggingface"))
    seconds = []
    for index, side in enumerate([common.ROOT, common.checkout(against, folder / "earlier")]):
        first = folder / f"run{index}"
        start = "--method ranpac --encoder facebook/dinov2-small --image-size 112"
        trained(side, f"{start} --data {folder}/week0", folder / "cache", out=first, HF_HOME=hub)
        flags = f"--from {first} --data {folder}/week1"
        seconds.append(trained(side, flags, folder / f"empty{index}", HF_HOME=hub)["wall"])
    return f"{seconds[0]:.1f} s; {against}: {seconds[1]:.1f} s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", type=Path, required=True)
    parser.add_argument("--against", default="HEAD", help="the commit to time photographs beside")
    options = parser.parse_args()
    bank = options.data_dir.resolve() / "banking77"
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
        timed = photographs(bank.parent / "pacs", options.against, Path(name))
    figures = {
        "Accuracy on all 77 intents after the seventh week": f"{100 * accuracy:.2f}%",
        "Forgetting over those weeks": f"{100 * metrics['forgetting']['mean']:.2f} points",
        "AUROC of the novelty score for 11 unseen intents, and its three draws": (
            f"{np.mean(areas):.3f} ({', '.join(f'{area:.3f}' for area in areas)})"
        ),
        "A week of 20 photographs under `--from`": timed,
    }
    common.save(
        "weekly", [common.shown(figure=name, value=value) for name, value in figures.items()]
    )


if __name__ == "__main__":
    main()
