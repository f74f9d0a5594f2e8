import csv
import dataclasses
import html.parser
import json
import re
import shutil
import subprocess

import numpy as np
import pytest
import scipy.stats
from PIL import Image

from cljax import InputError, report
from cljax.experiment import plots
from cljax.experiment.results_table import Table
from cljax.studies import comparison, figures, finished, writers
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
    assert (
        make(
            tmp_path, home / "sgd", home / "er", "--names", "_base", HOSTILE, "--spread", "interval"
        )
        == 0
    )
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
    text = writers.latex(Table(["Run"], [[r"[a]_\x{}&%$#~^ -1"], ["-1 ± 2"]]))
    assert (
        r"{[}a{]}\_{\textbackslash}x\{\}\&\%\$\#{\textasciitilde}{\textasciicircum} -1 \\" in text
    )
    assert r"$-$1 $\pm$ 2 \\" in " ".join(text.split())
    assert r"| a\|b \<i\> \[x\](y) |" in writers.markdown(Table(["Run"], [["a|b <i> [x](y)"]]))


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
        (
            lambda r: r["config"]["data"]["digits"].update(sha256="0"),
            "er differs from sgd: other examples",
        ),
        (lambda r: r["config"].update(test_split="val"), "--test-split val against test"),
        (lambda r: r["config"].update(epochs=9), "--epochs 9 against 1"),
        (lambda r: r["config"].update(image_size=112), "--image-size 112 against 0"),
        (lambda r: r["config"].update(pooling="mean"), "--pooling mean against auto"),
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
        (lambda r: r.update(format=3), "upgrade cljax"),
        (lambda r: r.update(format=2), "is damaged"),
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


def compiled(folder, *tables):
    """The text of a document that holds some tables, as pdflatex sets it."""
    if not (shutil.which("pdflatex") and shutil.which("pdftotext")):
        pytest.skip("it needs pdflatex and pdftotext")
    body = "\n\n".join(rf"\input{{{name}}}" for name in tables)
    (folder / "main.tex").write_text(
        r"\documentclass{article}\usepackage{booktabs}\pdfpagewidth=40in\hoffset=-1in"
        rf"\begin{{document}}{body}\end{{document}}"
    )
    for command in (
        "pdflatex -interaction=nonstopmode -halt-on-error main",
        "pdftotext -layout main.pdf",
    ):
        done = subprocess.run(command.split(), cwd=folder, capture_output=True, errors="replace")
        assert done.returncode == 0, done.stdout[-1000:]
    return " ".join((folder / "main.txt").read_text("utf-8").split())


def test_any_name_compiles_with_a_real_tex(home, tmp_path, monkeypatch):
    monkeypatch.setattr(figures, "FIGURES", {})
    assert make(tmp_path, home / "sgd", home / "er", "--names", "ER (α=0.5) --x 中", HOSTILE) == 0
    text = compiled(tmp_path, "table", "paper-table")
    assert text.count("ER (α=0.5) --x (U+4E2D)") == text.count("=1+1 <script>x</script> $") == 2
    rows = [["".join(map(chr, range(start, start + 32))), "1"] for start in range(0, 0x2400, 32)]
    (tmp_path / "signs.tex").write_text(writers.latex(Table(["Run", "[n]"], rows)), "ascii")
    compiled(tmp_path, "signs")


def made_up(home, path, final, method="er", seeds=(0, 1), benchmark="split-digits", **settings):
    """A run of two stages, with 30 and 10 test examples, whose seeds end at `final`."""
    found = json.loads((home / "er/results.json").read_text("utf-8"))
    kept = {name: found[name] for name in ("format", "config", "sources")}
    kept["config"] = {n: v for n, v in (kept["config"] | settings).items() if v is not None}
    values = {"example_accuracy": final, "average_accuracy": final, "forgetting": final}
    values["average_incremental_accuracy"] = [(0.9 + value) / 2 for value in final]
    order = settings.get("class_order", "")
    path.mkdir()
    (path / "results.json").write_text(json.dumps(kept | {
        "method": method, "benchmark": benchmark, "seeds": list(seeds),
        "domains": [f"a{order}", "b"], "stage_domains": [[f"a{order}"], ["b"]],
        "accuracy": [[[0.1, 0.1], [0.9, 0.0], [value - 0.1, value + 0.3]] for value in final],
        "risk_counts": [[[30, 0, 0], [0, 10, 0]]] * len(seeds), "risk_edges": [1, 2],
        "metrics": {name: {"per_seed": each} for name, each in values.items()},
    }))  # fmt: skip
    return path


def test_one_seed_has_a_difference_and_no_interval(home, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(figures, "FIGURES", {})
    runs = [made_up(home, tmp_path / m, [v], m, [0]) for m, v in (("er", 0.6), ("der", 0.45))]
    assert report.main([*map(str, runs), "--out", str(tmp_path / "out")]) == 0
    printed = capsys.readouterr().out
    assert " -15.00" in printed and "interval" not in printed and "nan" not in printed


def test_a_papers_table_has_methods_by_benchmarks_and_memories(home, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(figures, "FIGURES", {"forgetting": figures.forgetting})
    runs = [
        made_up(home, tmp_path / "a", [0.6, 0.7], memory_size=1000),
        made_up(home, tmp_path / "b", [0.4, 0.5], memory_size=200),
        made_up(home, tmp_path / "c", [0.3, 0.3], "der", memory_size=200),
        made_up(home, tmp_path / "d", [0.5, 0.5], "ncm", memory_size=None),
        made_up(home, tmp_path / "e", [0.7, 0.7], "joint", memory_size=None),
        made_up(home, tmp_path / "f", [0.2], "der", [0], "split-cifar100", memory_size=200),
    ]
    out = tmp_path / "out"
    assert make(out, *runs, "--metrics", "example-accuracy") == 0
    text = re.sub(" +", " ", (out / "paper-table.md").read_text("utf-8"))
    assert "| split-digits, memory 200, Final | split-digits, memory 1000, Final | split-c" in text
    assert (
        "| er | 45.00 ± 7.07 | **65.00 ± 7.07** | n/a |\n| der | 30.00 ± 0.00 | n/a | 20.00 |"
        in text
    )
    assert "| ncm | **50.00 ± 0.00** | 50.00 ± 0.00 | n/a |\n| joint | 70.00 ± 0.00 |" in text
    printed = capsys.readouterr().out
    assert "± is the standard deviation" in text and "45.00 ± 7.07" in printed
    assert max(map(len, printed.split("\n\n")[0].splitlines())) < 100
    latex = (out / "paper-table.tex").read_text("ascii")
    assert (
        r"\multicolumn{2}{c}{split-digits}" in latex and r"& \textbf{65.00 $\pm$ 7.07} &" in latex
    )
    with (out / "paper-table.csv").open(encoding="utf-8-sig") as file:
        first = next(csv.DictReader(file))
    assert float(first["split-digits, memory 200, example_accuracy: mean"]) == pytest.approx(0.45)

    # Other data stand apart: nothing is subtracted across them, and they have their own axes.
    with (out / "table.csv").open(encoding="utf-8-sig") as file:
        apart = [row for row in csv.DictReader(file) if row["run"] == "f"]
    assert {(row["pairs"], row["data"]) for row in apart} == {("0", "split-cifar100")}
    assert (out / "forgetting-2.png").exists()
    assert make(out, *runs[1:3], "--metrics", "forgetting") == 0
    assert "**30.00" in (out / "paper-table.md").read_text("utf-8")
    assert not (out / "forgetting-2.png").exists()
    assert make(out, *runs, "--metrics", "acuracy") == 2


def test_runs_of_one_name_are_pooled_over_class_orders_if_nothing_else_differs(home, tmp_path):
    one, two, other = (
        str(
            made_up(home, tmp_path / str(index), [final], seeds=[0], class_order=order, width=width)
        )
        for index, (final, order, width) in enumerate([(0.4, "1", 8), (0.6, "2", 8), (0.5, "3", 9)])
    )
    (run,) = loaded = finished.load([one, two], ["ER", "ER"])
    assert run.metrics["example_accuracy"] == {("1", 0): 0.4, ("2", 0): 0.6}
    curve = figures.learning_curves(loaded).axes[0].lines[0]
    np.testing.assert_allclose(curve.get_xydata(), [[1, 90], [2, 50]])  # By example, as papers do.
    for paths, message in (([one, one], "same seed"), ([one, other], "differ in width")):
        with pytest.raises(InputError, match=message):
            finished.load(paths, ["ER", "ER"])


def test_a_method_whose_steps_have_no_loss_gets_no_loss_curve(home, tmp_path):
    assert train(tmp_path, "--method", "ncm", "--budget", "smoke", "--examples", 200) == 0
    runs = finished.load([str(tmp_path), str(home / "sgd")], None)
    tests, losses = figures.learning_curves(runs).axes
    assert [line.get_color() for line in losses.lines] == [tests.lines[1].get_color()]


def test_a_first_run_that_lacks_a_setting_hides_no_difference_in_it(home, tmp_path):
    runs = [
        made_up(home, tmp_path / "ncm", [0.5, 0.5], "ncm", epochs=None, lora_rank=None),
        made_up(home, tmp_path / "er", [0.5, 0.5], "er", learning_rate=0.7),
        made_up(home, tmp_path / "der", [0.5, 0.5], "der", epochs=3, lora_rank=4),
    ]
    assert sorted(comparison.warnings(finished.load(runs, None))) == [
        "der differs from er: --epochs 3 against 1",
        "der differs from ncm: --lora-rank 4 against 0",
    ]


def test_a_test_on_learnt_examples_is_not_reported(home, tmp_path, capsys):
    def change(found):
        found["tested_on"] = "train"
        found["metrics"]["online_accuracy"] = {"per_seed": [0.25] * 4}

    assert make(tmp_path / "out", edited(home, tmp_path, change)) == 0
    said = capsys.readouterr()
    assert "held nothing out" in said.err and re.findall(r"\d+\.\d+ ±", said.out) == ["25.00 ±"]
    assert [path.name for path in tmp_path.glob("out/*.png")] == ["learning-curves.png"]


@pytest.mark.parametrize("count", [20, 40])
def test_many_domains_and_many_runs_stay_on_the_page(home, count):
    names = [f"a domain with a long name, {index}" for index in range(count)]
    many = results(home / "sgd") | {"domains": names, "stage_domains": [[name] for name in names]}
    many["accuracy"] = np.random.default_rng(0).uniform(size=(2, count + 1, count))
    (run,) = finished.load([str(home / "sgd")], None)
    runs = [dataclasses.replace(run, name=name) for name in names]
    for figure in (plots.accuracy_by_domain(many), figures.forgetting(runs)):
        figure.draw_without_rendering()
        texts = (
            figure.legends[0].get_texts() if figure.legends else figure.axes[1].get_yticklabels()
        )
        assert {names[0][-6:], names[-1][-6:]} <= {text.get_text()[-6:] for text in texts}
        for text in texts:
            assert all(figure.bbox.contains(*point) for point in text.get_window_extent().corners())
        assert figure.axes[0].bbox.width > 4 * figure.dpi
