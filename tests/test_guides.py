"""Each guide's commands and programs, in order, as a reader runs them. Some runs are shortened."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from tests.helpers import ROOT, results
from tests.model.weeks import read

WEEKS = {"week1": ("dog", "house"), "week2": ("giraffe", "dog"), "week3": ("horse", "guitar")}
EXAMPLES = {"python examples/": f"python {ROOT}/examples/"}


@pytest.fixture
def follow(data_dir, with_hub, tmp_path):
    """Runs a guide with some replacements, and returns what each command or program printed."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    env = os.environ | {"PATH": path, "PYTHONPATH": str(ROOT), "JAX_NUM_CPU_DEVICES": "1"}

    def run(command, status=0, **options):
        done = subprocess.run(
            command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=900, **options
        )
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout + done.stderr * bool(status)

    def guide(name, replacements=(), optimised=True):
        env.update({"XLA_FLAGS": ""} if optimised else {})
        page, said = (ROOT / f"docs/guides/{name}.md").read_text("utf-8"), []
        for old, new in dict(replacements).items():
            assert old in page
            page = page.replace(old, new)
        for language, code in re.findall(r"```(sh|python|latex)\n(.*?)```", page, re.DOTALL):
            if file := re.match(r"[#%] (\w+\.\w+)\n", code):
                (tmp_path / file[1]).write_text(code, "utf-8")
            elif language == "python":
                said.append(run([sys.executable, "-c", code]))
            else:
                for line in code.replace("\\\n", "").splitlines():
                    if not shutil.which(line.split()[0], path=path) and "=" not in line.split()[0]:
                        pytest.skip(f"the rest of this guide needs {line.split()[0]}")
                    said.append(run(line, int(line.endswith("# Fails.")), shell=True))
        return said

    return guide


def test_every_guide_has_a_test():
    for page in (ROOT / "docs/guides").glob("*.md"):
        assert f"test_{page.stem.replace('-', '_')}" in globals()


def test_photographs(follow, data_dir, tmp_path):
    (tmp_path / "unlabelled").mkdir()
    left = {p.name: sorted(p.glob("*.jpg")) for p in Path(data_dir, "pacs/photo").iterdir()}
    for week, classes in WEEKS.items():
        for name in classes:
            (tmp_path / week / name).mkdir(parents=True)
            for _ in range(15):
                shutil.copy(left[name].pop(), tmp_path / week / name)
    for name in ("dog", "house", "giraffe", "horse", "guitar", "person"):
        for index in range(3):
            shutil.copy(left[name].pop(), tmp_path / "unlabelled" / f"{name}-{index}.jpg")
    (tmp_path / "withdrawn/house").mkdir(parents=True)
    for path in sorted((tmp_path / "week1/house").iterdir())[:5]:
        shutil.copy(path, tmp_path / "withdrawn/house")
    # Each week's files are gone before the next.
    changes = {f"--out runs/{n}\n": f"--out runs/{n} && rm -r week{n}\n" for n in (1, 2, 3)}
    said = follow("photographs", changes | EXAMPLES, optimised=False)
    assert results(tmp_path / "runs/3")["domains"] == list(WEEKS)
    rows = read(tmp_path / "labels.csv")
    truth = np.array([Path(row["input"]).name.split("-")[0] for row in rows])
    labels, novelty = [r["prediction"] for r in rows], np.array([float(r["novelty"]) for r in rows])
    assert np.mean(labels == truth, where=truth != "person") > 0.9
    assert novelty[truth == "person"].min() > np.median(novelty[truth != "person"])
    assert json.loads(said[-1]) == labels


def test_texts(follow, data_dir, tmp_path):
    train, test = (pd.read_csv(f"{data_dir}/banking77/{part}.csv") for part in ("train", "test"))
    months = {
        "january": ["card_arrival", "exchange_rate"],
        "february": ["pin_blocked", "age_limit"],
    }
    for month, intents in months.items():
        chosen = train[train.category.isin(intents)].groupby("category").head(25)
        chosen.to_csv(tmp_path / f"{month}.csv", index=False)
    inbox = test[test.category.isin(np.ravel([*months.values()]))].groupby("category").tail(5)
    (tmp_path / "inbox.txt").write_text("\n".join(" ".join(t.split()) for t in inbox.text), "utf-8")
    said = follow("texts", EXAMPLES, optimised=False)
    assert "'delivery'" in said[3] and "[False  True]" in said[3]
    deployed = np.array(json.loads(said[-1]))
    truth = inbox.category.replace("card_arrival", "delivery").to_numpy(str)
    answered, kept = deployed.astype(bool), truth != "age_limit"
    assert np.mean(deployed == truth, where=answered & kept) > 0.9
    assert answered[kept].sum() >= 12 and answered[~kept].sum() <= 1
    assert (
        np.mean([row["prediction"] for row in read(tmp_path / "routed.csv")] == inbox.category)
        > 0.9
    )


def test_drifting_table(follow, data_dir, tmp_path):
    rows = pd.read_csv(f"{data_dir}/electricity.csv")
    rows[:3000].to_csv(tmp_path / "market.csv", index=False)
    rows[3000:3300].to_csv(tmp_path / "today.csv", index=False)
    said = follow("drifting-table")
    assert "repeating the last label" in said[0] and (tmp_path / "report/experts.png").exists()
    online = results(tmp_path / "runs/today")["metrics"]["online_accuracy"]["mean"]
    assert online > 0.88 and int(said[2].split("%")[0]) == pytest.approx(100 * online, abs=1)


def test_paper(follow, tmp_path):
    shorter = {"200 500 --class-orders 1993 1994 1995": "200 --class-orders 1993 --examples 3000"}
    shorter |= {"er derpp icarl bic mine": "icarl mine", "ER DER++ iCaRL BiC": "iCaRL"}
    said = follow("paper", shorter | {"0.003,0.01,0.03,0.1,0.3,1,3": "0.03,0.1"}, optimised=False)
    assert re.search(r"Ours +1 +[6-9]\d\.", said[1]) and (tmp_path / "paper.pdf").exists()
    assert results(tmp_path / "runs/ablation")["metrics"]["stability_gap"]["mean"] > 0


def test_reproduce(follow, tmp_path):
    shutil.copytree(ROOT / "results/reproduce", tmp_path / "results/reproduce")
    shorter = {"quantile-table-2 --out": "quantile-table-2 --budget smoke --out"}
    shorter |= {"--out runs/vcbml": "--budget smoke --network mlp --out runs/vcbml"}
    said = follow("reproduce", shorter)
    assert "87.08" in said[2] and "79.37" in said[2] and "0.99999" in said[4]
    assert results(tmp_path / "runs/quantile")["metrics"]["average_accuracy"]["mean"] > 0.84


def test_accelerators(follow, tmp_path):
    shorter = {
        "--out runs/cifar": "--width 2 --epochs 1 --stages 2 --examples 200 --out runs/cifar"
    }
    follow("accelerators", shorter, optimised=False)
    assert results(tmp_path / "runs/seeds")["seeds"] == [0, 1, 2, 3]
    assert results(tmp_path / "runs/cifar")["config"]["passes"] == "separate"


def test_debugging(follow, tmp_path):
    said = follow("debugging", optimised=False)
    assert "not finite at step" in said[0] and re.search(r'faulty.py", line 8', said[1])
    assert (tmp_path / "report/anytime.png").exists()
