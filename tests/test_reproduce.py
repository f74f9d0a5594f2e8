import json
import re
import shlex
import shutil
from dataclasses import replace

import numpy as np
import pytest
import scipy.stats

import cljax
from cljax.data import with_validation
from cljax.experiment import build_data, cli, plots
from cljax.experiment.config import Options
from cljax.experiment.presets import BENCHMARKS
from cljax.experiment.stored_settings import changed_settings
from cljax.methods.registry import METHODS
from cljax.studies.papers import (
    calibration,
    completion,
    entries,
    entry_cells,
    oracle,
    reproduce_cli,
    theory,
)
from cljax.studies.papers.paper_figures import FIGURES
from cljax.studies.papers.recipes import TUNING_SEED, Recipe
from cljax.studies.papers.stream_tables import beside
from cljax.studies.papers.targets import TARGETS, Target
from docs import generate
from tests.helpers import ROOT, results, toy_images, train


def test_the_listing_counts_only_what_is_left_and_an_unknown_target_is_refused(capsys, tmp_path):
    def minutes(out):
        assert reproduce_cli.main(["--out", str(out)]) == 0
        return int(re.search(r"quantile-table-2 +(\d+) min", capsys.readouterr().out)[1])

    assert minutes(tmp_path) > minutes(ROOT / "results/reproduce") == 0
    assert reproduce_cli.main(["quantile-tabel-1"]) == 2
    assert "did you mean quantile-table-1" in capsys.readouterr().err


def test_recipes_share_a_name_exactly_when_they_share_their_settings():
    recipes = [recipe for target in TARGETS.values() for recipe in target.recipes.values()]
    runs = {
        (
            recipe.name,
            repr(
                (
                    recipe.method,
                    recipe.benchmark,
                    recipe.config("cpu").settings,
                    recipe.grid,
                    recipe.oracle,
                )
            ),
        )
        for recipe in recipes
    }
    assert (
        len(runs) == len({name for name, _ in runs}) == len({run for _, run in runs}) < len(recipes)
    )
    assert all(recipe.seeds <= TUNING_SEED for recipe in recipes)


def test_a_target_equals_the_training_command_resumes_and_refuses_other_settings_or_data(
    tmp_path, monkeypatch, capsys
):
    recipe = Recipe(
        "er", "rotated-digits", 2, 1.0, grid={"learning_rate": (1e-6, 0.1)}, tuning_seeds=2
    )
    table = entry_cells.by_entry("Run", "Avg")(
        lambda key, entry: [key, entry_cells.ours(entry, "average_accuracy")]
    )
    monkeypatch.setitem(TARGETS, "toy", Target("a toy", table, {"only": recipe}))
    command = ["toy", "--budget", "smoke", "--out", str(tmp_path)]
    assert reproduce_cli.main(command) == 0
    path = tmp_path / f"{recipe.name}.json"
    whole = json.loads(path.read_text())
    first, second = whole["sweep"]["validation_accuracy"][1]
    assert first != second and recipe.tuning("smoke").seeds == [100, 101]
    flags = ("--method", "er", "--budget", "smoke", "--learning-rate", 0.1, "--seeds", 1)
    assert train(tmp_path / "run", *flags) == 0
    expected = results(tmp_path / "run")["metrics"]["average_accuracy"]["mean"]
    assert whole["seeds"]["1"]["average_accuracy"] == pytest.approx(expected, abs=0.01)

    path.write_text(json.dumps(whole | {"seeds": {"0": {"average_accuracy": 0.5}}}))
    monkeypatch.setattr(completion.run, "sweep", None)
    assert reproduce_cli.main(command) == 0
    seeds = json.loads(path.read_text())["seeds"]
    assert seeds == {"0": {"average_accuracy": 0.5}, "1": whole["seeds"]["1"]}

    def refused(cause, *flags):
        capsys.readouterr()
        status, said = reproduce_cli.main([*command, *flags]), capsys.readouterr()
        return status == 2 and cause in said.err and not said.out

    assert refused("--examples was 1000, not 0", "--budget", "cpu")
    path.write_text(json.dumps(whole | {"settings": whole["settings"] | {"replay_size": 1}}))
    assert refused("--replay-size was 1, not 64")
    path.write_text(json.dumps(whole | {"sweep": {"candidates": [{"learning_rate": 0.1}]}}))
    assert refused("--sweep was")
    path.write_text(json.dumps(whole))
    monkeypatch.setattr(build_data, "_dataset", lambda name, *_: toy_images(name=name))
    assert refused("the data in digits have changed")

    # A copy, such as that of the clone's results, makes no claim about this machine's data.
    (tmp_path / "copy").mkdir()
    shutil.copy(path, tmp_path / "copy")
    assert reproduce_cli.main([*command, "--out", str(tmp_path / "copy")]) == 0
    path.write_text(json.dumps(whole | {"format": 2}))
    assert refused("upgrade cljax")
    path.write_text("{")
    assert refused("damaged")


def test_every_stored_entry_belongs_to_a_target_and_has_its_present_settings():
    folder = ROOT / "results/reproduce"
    recipes = {
        recipe.name: recipe for target in TARGETS.values() for recipe in target.recipes.values()
    }
    stored = [recipes[path.stem] for path in folder.glob("*.json")]
    assert len(stored) > 200
    for recipe in stored:
        entry = entries.read(folder, recipe, "cpu")
        entries.check(folder, recipe, "cpu", entry)
        if recipe.tuned_as:
            winner = entry_cells.chosen(entries.read(folder, recipe.tuned_as, "cpu"))
            fixed = METHODS[recipe.method].variant  # Such as vcbml-nor's nu.
            assert entry["chosen"] == {name: fixed.get(name, v) for name, v in winner.items()}
        elif not recipe.given:  # A method's defaults are the settings of its row.
            assert entry_cells.chosen(entry).items() <= recipe.config("cpu").settings.items(), (
                recipe
            )


def commands_on(page):
    """The arguments of each `cljax.train` in a page's shell blocks."""
    text = "".join(re.findall(r"```sh\n(.*?)```", page, re.DOTALL)).replace("\\\n", " ")
    for name, value in re.findall(r'^(\w+)="(.*?)"', text, re.DOTALL | re.MULTILINE):
        text = text.replace(f"${name}", value.replace("\n", " "))
    return map(shlex.split, re.findall(r"python -m cljax.train (.*)", text))


@pytest.mark.parametrize("path", sorted(ROOT.glob("results/runs/*.json")), ids=lambda p: p.stem)
def test_a_stored_run_has_the_settings_that_a_command_on_its_page_gives_today(path, monkeypatch):
    monkeypatch.chdir(ROOT)  # A command may name a file in examples/.
    run = json.loads(path.read_bytes())
    pages = (page.read_text("utf-8") for page in generate.PAGES)
    [page] = [text for text in pages if f"table: runs/{run['benchmark']} " in text]
    configs = [cli.parse(words)[0] for words in commands_on(page) if run["method"] in words]
    differences = [
        changed_settings(run["method"], run["config"], config.settings)
        for config in configs
        if (config.benchmark, config.seeds) == (run["benchmark"], run["seeds"])
    ]
    assert [] in differences


def test_the_calibration_study_finds_the_factor_that_the_labels_were_drawn_with():
    def domain(seed, ratio):
        rng = np.random.default_rng(seed)
        logits = np.float32(rng.normal(size=(40, 1, 200, 3)))
        y = np.argmax(2 * ratio * logits[:, 0] + rng.gumbel(size=(40, 200, 3)), 2)
        scatter = np.full((40, 1), -np.log1p(ratio), np.float32)
        query = cljax.Batch(x=None, y=y, mask=y >= 0)
        support = cljax.Batch(x=None, y=y[:, :6], mask=y[:, :6] >= 0)
        found = cljax.Prediction(outputs=logits, weights=np.ones((40, 1)), scatter=scatter)
        return found, cljax.Episode(support=support, query=query)

    found = calibration.study(*([domain(seed, 0.25), domain(seed, 1.5)] for seed in (0, 1)))
    assert found["sharpened"]["factor"] == 2 and found["sharpened"]["calibration_error"] < 0.02
    assert found["temperature"]["calibration_error"] > 0.1


def test_the_oracle_weights_open_components_by_the_query_labels():
    # Component 0 is sure of class 0, 1 leans to class 1, and the closed 2 is always right.
    y = np.array([1, 1, 1, 0])
    outputs = np.float32([[[4, 0]] * 4, [[0, 1]] * 4, 9 * np.eye(2)[y]])
    prediction = cljax.Prediction(outputs=outputs, weights=np.float32([0.9, 0.1, 0]))
    query = cljax.Batch(x=None, y=y, mask=np.ones(4, bool))
    found = oracle.episode_accuracies(prediction, query, np.array([True, True, False]))
    assert found == {"support": 0.25, "query_loss": 0.75, "best": 0.75}


@pytest.mark.slow
def test_the_oracles_own_rule_scores_what_the_run_does(tmp_path):
    tiny = {"network": "linear", "domains": "glyphs,palettes", "components": 2, "sharpness": 1.0}
    recipe = Recipe("vcbml", "three-domains", 1, 1.0, tiny, oracle=True, calibration=True)
    completion.complete(tmp_path, recipe, "smoke", Options())
    found = entries.read(tmp_path, recipe, "smoke")["seeds"]["0"]
    assert found["oracle"]["support"] == pytest.approx(found["by_domain"]["accuracy"][-1], abs=1e-4)
    assert set(found["calibration"]) == {"none", "temperature", "sharpened"}


@pytest.mark.slow
def test_a_long_runs_checkpoints_do_not_outlive_its_entry(tmp_path, monkeypatch):
    tiny = {"network": "linear", "domains": "glyphs", "episodes": 4, "test_episodes": 2}
    found = []
    for rate in (1e-6, 0.1):
        recipe = Recipe("maml", "three-domains", 1, 1.0, tiny)
        monkeypatch.setitem(BENCHMARKS["three-domains"].defaults, "inner_rate", rate)
        completion.complete(tmp_path, recipe, "long", Options())
        found.append(entries.read(tmp_path, recipe, "long")["seeds"])
        (tmp_path / f"{recipe.name}.json").unlink()
    assert found[0] != found[1]


def test_the_pacs_tables_average_over_held_out_domains_within_each_seed():
    def entry(*unseen):
        own = ({"target_accuracy": u, "average_accuracy": 0.7} for u in unseen)
        seeds = {str(i): s | {"seen_accuracies": [0.9, 0.8 - i / 10]} for i, s in enumerate(own)}
        return {"method": "quantile", "seeds": seeds}

    stored = {("a", "x"): entry(0.5, 0.7), ("a", "y"): entry(0.3, 0.5)}
    stored |= {("b", "x"): entry(0.6, 0.8), ("b", "y"): entry(0.3, 0.5)}
    main, risk = (
        re.sub(" +", " ", TARGETS[f"quantile-pacs{n}"].table(stored)) for n in ("", "-risk")
    )
    assert "| a | 60.00 | 40.00 | 50.00 ± 14.14 | 75.00 ± 7.07 | 70.00 ± 0.00 |" in main
    assert "| b | 55.00 ± 14.14 | +5.00 [+5.00, +5.00] |" in risk


def test_paired_intervals_match_scipy():
    first, second = np.array([0.9, 0.8, 0.85, 0.7]), np.array([0.88, 0.79, 0.8, 0.71])
    low, high = scipy.stats.ttest_rel(100 * first, 100 * second).confidence_interval()
    assert entry_cells.paired(first, second) == f"+1.75 [{low:+.2f}, {high:+.2f}]"


def test_a_miss_and_a_diverged_seed_are_marked():
    entry = {"seeds": {"0": {"m": 0.5}, "1": {"m": 0.52}}}
    assert beside(entry, "m", (53.0, None), 3) == ["51.00 ± 1.41", "53.00"]
    assert beside(entry, "m", (55.0, 0.2), 3)[0].endswith("†")
    entry["seeds"]["2"] = {"failure": "not finite"}
    assert beside(entry, "m", (51.0, 0.2), 3)[0] == "51.00 ± 1.41 (1 diverged) †"
    entry["seeds"]["2"] = {"an older metric": 0.1}
    assert entry_cells.ours(entry, "m") == "51.00 ± 1.41 (n = 2)"


def test_the_simulations_match_closed_forms_and_respect_the_bounds():
    one = theory.memorisation(1)
    variance = 0.2**2 / 12 / theory.BATCH_SIZE
    assert one["error"] == pytest.approx(variance / 2 * scipy.stats.chi2.ppf(0.95, 1), rel=0.2)
    assert 0 < one["bound"] <= one["observed"] and theory.memorisation(64, 10)["vacuous"]
    # With one environment the estimate is its own risk. At theta = 1/2 or at -1/2 that is at
    # most 1/8, and the true quantile there is 0.82^2 / 2.
    assert theory.generalisation(1, 50)["observed"] == 1
    many = theory.generalisation(4096, 50)
    assert many["observed"] <= many["bound"] < 1


def test_episodic_recipes_share_one_tuning_and_fill_every_view(tmp_path, monkeypatch):
    monkeypatch.setattr(
        build_data, "_dataset", lambda name, *_: with_validation(toy_images(train=40, name=name))
    )
    tiny = {"network": "mlp", "ways": 2, "shots": 1, "queries": 1, "test_queries": 1}
    grid = {"learning_rate": (0.02, 1e30)}
    parent = Recipe("dpmm", "four-domains", 1, 1.0, tiny, grid)
    child = replace(parent, given=tiny | {"concentration": 2.0}, grid={}, tuned_as=parent)
    (tmp_path / "data" / "mini_imagenet").mkdir(parents=True)  # In place of the user's own copy.
    completion.complete(tmp_path, child, "smoke", Options(data_dir=str(tmp_path / "data")))
    entry, tuned = (entries.read(tmp_path, recipe, "smoke") for recipe in (child, parent))
    assert entry["chosen"] == tuned["sweep"]["winner"] == {"learning_rate": 0.02}
    assert not tuned["seeds"] and parent.tuning("paper") is None

    found = entry["seeds"]["0"]["by_domain"]
    found["accuracy"][2] = [0.9, 0.5, 0.1, 0.1]
    found["intervals"]["accuracy"][2] = [0.06, 0.08, 1, 1]
    found["episodes_led"] = [[9, 1], [2, 8], [0, 10], [1, 9]]
    entry["sweep"], shown = tuned["sweep"], {}
    for name in (name for name in TARGETS if name.startswith("vcbml")):
        stored = dict.fromkeys(TARGETS[name].recipes, entry)
        shown[name] = re.sub(" +", " ", TARGETS[name].table(stored))
        assert len({line.count("|") for line in shown[name].splitlines()}) == 1
        if name in FIGURES:
            assert plots.png(FIGURES[name](stored)).startswith(b"\x89PNG")
    assert "| 70.00 ± 5.00 |" in shown["vcbml-table-1"] and "| 79.37 |" in shown["vcbml-table-1"]
    assert shown["vcbml-figure-4"].endswith("| 90.0% | 20.0% | 0.0% | 10.0% | 90.0% |")


def test_the_curve_of_a_stored_entry_runs_from_few_classes_to_many():
    stored = TARGETS["meta-continual"].stored(ROOT / "results/reproduce", "cpu")
    (line,) = FIGURES["meta-continual"]({"oml": stored["oml"]}).axes[0].get_lines()
    by_ways = stored["oml"]["seeds"]["0"]["by_ways"]
    expected = [(ways, 100 * by_ways[str(ways)]) for ways in (10, 50, 100, 200, 400, 600)]
    np.testing.assert_allclose(line.get_xydata(), expected)
