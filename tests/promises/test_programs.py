"""The Python programs in the manual of 49c0157 still run.

A page whose programs today's manual still shows is left to the tests of that manual.
"""

import json
import re
import shutil
import sys
from pathlib import Path
from unittest import mock

import pandas as pd
import pytest
from PIL import Image

from cljax import export
from tests.data.test_named import write_mnist
from tests.helpers import ROOT, train
from tests.promises import pin, stored

PAGES = json.loads((Path(__file__).parent / "49c0157.json").read_bytes())["programs"]
SHOWN = [block for blocks in pin.programs().values() for block in blocks]
CHANGED = [page for page, blocks in PAGES.items() if not set(blocks) <= set(SHOWN)]


def write_texts():
    shutil.copytree("bert", "sentence-transformers/all-MiniLM-L6-v2")  # A folder outranks the Hub.
    for month, part in (("january", "first"), ("february", "second")):
        table = pd.read_csv(f"{part}.tsv", sep="\t").rename(columns={"label": "category"})
        table.to_csv(f"{month}.csv", index=False)


def write_market():
    table = pd.read_csv("more.csv").rename(columns={"label": "class"})
    table.drop(columns=["d", "city", "day"]).to_csv("market.csv", index=False)


def write_photographs():
    y = stored.classes_of("asked")
    for row, image in enumerate(stored.images(y)):
        for folder in (Path("week", stored.NAMES[y[row]]), Path("unlabelled")):
            folder.mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(folder / f"{row}.jpg")
    assert train("run", *["--method", "ncm", "--encoder", "vit", "--data", "week"]) == 0
    assert export.main(["run", "--out", "model"]) == 0


GUIDES = {"texts": write_texts, "drifting-table": write_market, "photographs": write_photographs}
"""What stands in for the files that a guide's reader has by the time of its program."""


@pytest.mark.slow
@pytest.mark.parametrize("page", CHANGED)
def test_a_page_that_has_changed(page, unpack, tmp_path, monkeypatch):
    unpack("49c0157")
    write_mnist(tmp_path / "mnist")
    shutil.unpack_archive(ROOT / "tests/data/tfds.zip")
    monkeypatch.setenv("CLJAX_DATA", str(tmp_path))
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "array_record"))
    monkeypatch.setitem(sys.modules, "wandb", mock.MagicMock())
    monkeypatch.syspath_prepend(tmp_path)
    if write_files := GUIDES.get(Path(page).stem):
        write_files()
    names = {}
    for code in PAGES[page]:
        if "import nnx" in code:
            pytest.importorskip("flax.nnx", exc_type=ImportError)
        if file := re.match(r"# (\w+\.py)\n", code):
            Path(file[1]).write_text(code, "utf-8")
        else:
            exec(code, names)
