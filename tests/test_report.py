import csv
import html.parser
import json
import shutil

import numpy as np
import pytest
import scipy.stats
from PIL import Image

from cljax import report
from cljax.reporting import figures, finished, writers
from tests.helpers import ROOT, finish, results, start, train

HOSTILE = r"=1+1 <script>x</script> $\bad{ a_b|c & 5%"


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder, flags = tmp_path_factory.mktemp("runs"), ("--budget", "smoke", "--examples", 200)
    assert train(folder / "sgd", "--method", "sgd", *flags, "--seeds", 0, 1, 2) == 0
    assert train(folder / "er", "--method", "er", *flags, "--seeds", 3, 2, 1, 0) == 0
    return folder


def make(out, *arguments):
    return report.main([*map(str, arguments), "--out", str(out)])


def edited(home, tmp_path, change):
    shutil.copytree(home / "er", tmp_path / "edited")
    found = json.loads((home / "er/results.json").read_text("utf-8"))
    change(found)
    (tmp_path / "edited/results.json").write_text(json.dumps(found))
    return tmp_path / "edited"


def test_the_table_equals_scipys_paired_test_and_names_stay_text(home, tmp_path, capsys):
    assert make(tmp_path, home / "sgd", home / "er", "--names", "_base", HOSTILE) == 0
    assert not capsys.readouterr().err
    with (tmp_path / "table.csv").open(encoding="utf-8-sig", newline="") as file:
        row = next(
            r
            for r in csv.DictReader(file)
            if r["metric"] == "average_accuracy" and r["pairs"] == "3"
        )
    sgd, er = (results(home / n)["metrics"]["average_accuracy"]["per_seed"] for n in ("sgd", "er"))
    low, high = scipy.stats.ttest_rel(er[:0:-1], sgd).confidence_interval()
    assert float(row["difference"]) == pytest.approx((low + high) / 2)
    assert float(row["difference_half_width"]) == pytest.approx((high - low) / 2)
    low, high = scipy.stats.ttest_1samp(er, 0).confidence_interval()
    assert f"{100 * np.mean(er):.2f} ± {50 * (high - low):.2f}" in (
        tmp_path / "table.md"
    ).read_text("utf-8")
    assert row["run"] == f"'{HOSTILE}"

    tags, texts, parser = [], [], html.parser.HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda *tag: tags.append(tag), texts.append
    parser.feed((tmp_path / "report.html").read_text("utf-8"))
    sources = [dict(attributes)["src"] for tag, attributes in tags if tag == "img"]
    assert HOSTILE in texts and not {"script", "link"} & {tag for tag, _ in tags}
    assert len(sources) == 5 and all(source.startswith("data:image/png") for source in sources)
    for path in tmp_path.glob("*.png"):
        assert np.asarray(Image.open(path)).std() > 10
        pdf = path.with_suffix(".pdf").read_bytes()
        assert pdf.startswith(b"%PDF") and b"/Type3" not in pdf and b"/FontFile2" in pdf


def test_latex_and_markdown_escape_their_own_signs():
    text = writers.latex(["Run"], [[r"[a]_\x{}&%$#~^ -1"], ["-1 ± 2"]])
    assert r"{[}a{]}\_\textbackslash{}x\{\}\&\%\$\#\textasciitilde{}\^{} -1 \\" in text
    assert r"$-$1 $\pm$ 2 \\" in " ".join(text.split())
    assert writers.markdown(["Run"], [["a|b <i> [x](y)"]]).endswith(r"| a\|b \<i\> \[x\](y) |")


def test_the_figures_show_the_stored_numbers(home):
    (run,) = loaded = finished.load([str(home / "sgd")], None)
    line = figures.forgetting(loaded).axes[0].lines[0]
    assert line.get_ydata()[-1] == pytest.approx(
        100 * run.results["metrics"]["forgetting"]["mean"], abs=1e-4
    )
    counts, edges = np.array(run.results["risk_counts"]), [0, *run.results["risk_edges"]]
    assert (counts.sum(2) == 200).all()
    lower = counts @ edges / 200  # Each loss lies between its bin's edges, which are 1.78 apart.
    loss = np.array(run.results["negative_log_likelihood"])[:, -1]
    assert (lower <= loss).all() and (loss <= 1.78 * lower + 1e-4).all()


@pytest.mark.parametrize(
    ("change", "warning"),
    [
        (lambda r: r["config"]["data"]["digits"].update(sha256="0"), "in data: other examples"),
        (lambda r: r["config"].update(test_split="val"), "in data: test_split val against test"),
        (lambda r: r["config"].update(epochs=9), "in budget: epochs 9 against 1"),
        (lambda r: r.update(seeds=[5, 6, 7, 8]), "shares no seed"),
    ],
)
def test_unlike_runs_get_a_warning(home, tmp_path, capsys, change, warning, monkeypatch):
    monkeypatch.setattr(figures, "FIGURES", {})
    assert make(tmp_path, home / "sgd", edited(home, tmp_path, change)) == 0
    assert warning in capsys.readouterr().err and warning in (tmp_path / "report.html").read_text(
        "utf-8"
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda r: r.update(format=2), "upgrade cljax"),
        (lambda r: r.pop("metrics"), "lacks metrics"),
        (lambda r: r["accuracy"].pop(), "damaged"),
        (lambda r: r.update(score=r["accuracy"], score_name="error"), "report them apart"),
    ],
)
def test_bad_results_are_named(home, tmp_path, capsys, change, message):
    assert make(tmp_path / "out", home / "sgd", edited(home, tmp_path, change)) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "out").exists()


def test_a_users_file_is_never_replaced(home, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(figures, "FIGURES", {})
    (tmp_path / "table.tex").write_text("mine")
    assert make(tmp_path, home / "sgd") == 2 and (tmp_path / "table.tex").read_text() == "mine"
    assert make(tmp_path / "new", home / "sgd") == make(tmp_path / "new", home / "er") == 0


def test_a_bare_results_file_of_a_mixture_reports_without_jax(tmp_path):
    script = f"""
import sys
from cljax.report import main
assert main(["results/runs/three-domains-vcbml.json", "--out", {str(tmp_path)!r}]) == 0
assert "jax" not in sys.modules
"""
    assert "Average accuracy" in finish(start("-c", script, module=None, cwd=ROOT))
