"""Run folders that earlier releases wrote must keep opening. Never rewrite an archive here."""

import shutil

import chex
import pytest

from cljax.experiment import build_data
from tests.helpers import ROOT, fixed_data, results, saved, train

SHARED = "--width 2 --optimizer adam --learning-rate 0.01"
RUNS = {
    "derpp": f"--method derpp --memory-size 5 --batch-size 8 {SHARED}",
    "vcbml": "--method vcbml --network mlp --components 2 --domains glyphs,glyphs --budget smoke "
    f"--ways 2 --shots 1 --queries 1 --test-queries 1 {SHARED}",
}


@pytest.mark.parametrize("method", RUNS)
def test_a_stopped_run_of_format_1_opens_whole_and_goes_on(method, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(build_data, "_dataset", fixed_data)
    shutil.unpack_archive(ROOT / "tests/promises/format-1.zip", tmp_path)
    out = tmp_path / method
    record, before = saved(out)
    assert train(out, *RUNS[method].split(), "--resume") == 0
    error = capsys.readouterr().err
    assert "damaged" not in error and "stage 1 of" not in error
    first_row = [test["correct"] / test["count"] for test in record["tests"][1]]
    assert results(out)["accuracy"][0][1] == first_row
    after = {name: array for name, array in saved(out)[1].items() if ".watch." not in name}
    chex.assert_trees_all_equal_shapes(after, before)  # vcbml has gained a watch for changes.
