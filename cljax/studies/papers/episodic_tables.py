"""The tables of the episodic methods, with ours beside the published."""

from collections.abc import Callable
from typing import Any

import numpy as np

from cljax.experiment.presets import BENCHMARKS
from cljax.experiment.results_table import over_seeds
from cljax.model.resolution import dataset_names
from cljax.studies.papers import entry_cells as cells
from cljax.studies.papers import published_vcbml as published
from cljax.studies.papers.entries import Entries, Entry
from cljax.studies.papers.entry_cells import AVERAGE, by_entry, markdown, ours, per_seed, percents

DOMAINS = ("Omniglot", "CIFAR-FS", "miniImageNet", "Flowers")


def by_domain(entry: Entry) -> list[dict[str, Any]]:
    """The tables by domain of each seed that did not diverge."""
    return [seed["by_domain"] for seed in entry["seeds"].values() if "by_domain" in seed]


def _cell(entry: Entry, row: int, domains: slice, score: str = "accuracy") -> str:
    """The mean over some domains and the seeds, with its 95% interval over test episodes."""
    seeds = by_domain(entry)
    scale = 1 if score == "negative_log_likelihood" else 100
    if not seeds:
        return "diverged"
    values = scale * np.array([seed[score][row][domains] for seed in seeds])
    halves = scale * np.array([seed["intervals"][score][row][domains] for seed in seeds], float)
    half = np.linalg.norm(halves, axis=1).mean() / halves.shape[1]
    return f"{values.mean():.2f} ± {half:.2f}"


def _each(entry: Entry, row: int) -> list[str]:
    return [_cell(entry, row, slice(index, index + 1)) for index in range(4)]


def _final_means(entry: Entry) -> list[str]:
    last = [seed["accuracy"][-1] for seed in by_domain(entry)]
    return percents(np.mean(last, 0)) if last else ["diverged"] * 4


def _each_seed(entry: Entry, metric: str) -> str:
    return ", ".join(percents(per_seed(entry, metric)))


def _components(entry: Entry) -> str:
    return " ".join(str(seed["components"]) for seed in by_domain(entry) if "components" in seed)


def _theirs(row: published.Row | None) -> list[str]:
    return [f"{mean:.2f}" for mean, _ in row] if row else [""] * 4


def _ours_and_theirs(*columns: str) -> list[str]:
    return [f"{whose}: {name}" for whose in ("Ours", "Published") for name in columns]


def by_stage(title: str, figures: dict[Any, published.Row]) -> Callable[[Entries], str]:
    """After each stage, the mean over the data sets so far."""

    @by_entry(title, "Seeds", *_ours_and_theirs("stage 1", "stage 2", "stage 3", "stage 4"))
    def table(key: Any, entry: Entry) -> list[Any]:
        ended = len(by_domain(entry))
        lost = len(entry["seeds"]) - ended
        seeds = f"{ended} ({lost} diverged)" if lost else ended
        so_far = (_cell(entry, stage, slice(stage)) for stage in range(1, 5))
        return [f"`{key}`", seeds, *so_far, *_theirs(figures.get(key))]

    return table


def table_2(entries: Entries) -> str:
    rows = (
        [stage, f"`{name}`", *_each(entry, stage), *_theirs(published.TABLE_2.get((stage, name)))]
        for stage in (1, 4)
        for name, entry in entries.items()
        if entry["seeds"]
    )
    return markdown(("After stage", "Method", *_ours_and_theirs(*DOMAINS)), rows)


@by_entry("Method", "Final mean, by seed", "Forgetting, by seed")
def forgetting(method: str, entry: Entry) -> list[Any]:
    return [f"`{method}`", _each_seed(entry, AVERAGE), _each_seed(entry, "forgetting")]


@by_entry("Order", "Method", *DOMAINS, "Mean", "Forgetting", "Components")
def orders(key: tuple[str, str], entry: Entry) -> list[Any]:
    names = dataset_names(BENCHMARKS[entry["benchmark"]], entry["settings"])
    means = dict(zip(names, _final_means(entry), strict=True))
    figures = ours(entry, AVERAGE), ours(entry, "forgetting"), _components(entry)
    each = (means[name] for name in BENCHMARKS[entry["benchmark"]].datasets)
    return [key[0], f"`{key[1]}`", *each, *figures]


@by_entry("Method", "Validation mean at each nu", "Seeds", "Mean", "Forgetting")
def kl_weight(name: str, entry: Entry) -> list[Any]:
    sweep = entry["sweep"]
    scores = zip(sweep["candidates"], sweep["validation_accuracy"], strict=True)
    tried = (f"{c['nu']:g}: {100 * (s[0] or np.nan):.1f}" for c, s in scores if "nu" in c)
    figures = ours(entry, AVERAGE), ours(entry, "forgetting")
    return [f"`{name}`", "; ".join(tried), len(entry["seeds"]), *figures]


@by_entry("Concentration", "Components", "Mean", "Forgetting")
def concentration(alpha: float, entry: Entry) -> list[Any]:
    return [f"{alpha:g}", _components(entry), ours(entry, AVERAGE), ours(entry, "forgetting")]


def uncertainty(entries: Entries) -> str:
    """The calibration error, and in brackets the NLL, of the seeds that were studied."""
    rows = []
    for method, entry in entries.items():
        if seeds := [s["calibration"] for s in entry["seeds"].values() if "calibration" in s]:
            figures = (
                f"{over_seeds([seed[remedy]['calibration_error'] for seed in seeds])} "
                f"({np.mean([seed[remedy]['loss'] for seed in seeds]):.2f})"
                for remedy in ("none", "temperature", "sharpened")
            )
            factors = ", ".join(f"{seed['sharpened']['factor']:g}" for seed in seeds)
            rows.append([f"`{method}`", len(seeds), *figures, factors])
    header = "Method", "Seeds", "No remedy", "One temperature", "Sharpened", "Sharpness"
    return markdown(header, rows)


def separation(entries: Entries) -> str:
    """How often the first component, which Omniglot opened, has the most weight."""
    rows = []
    for seed, found in entries["vcbml"]["seeds"].items():
        if tables := found.get("by_domain"):
            led = np.array(tables["episodes_led"])
            right = led[0, 0] + led[1:, 1:].sum()
            shares = [*(led[:, 0] / led.sum(1)), right / led.sum()]
            rows.append([seed, tables["components"], *(f"{share:.1%}" for share in shares)])
    leads = (f"Component 1 leads on {name}" for name in DOMAINS)
    return markdown(("Seed", "Components", *leads, "Omniglot told from photographs"), rows)


def final(entries: Entries) -> str:
    """Each method after the last stage, and any `vcbml`'s lead over it on the same seeds."""
    lead = ["`vcbml`'s lead"] if entries.get("vcbml", {}).get("seeds") else []
    rows = []
    for name, entry in entries.items():
        if not entry["seeds"]:
            continue
        row = [f"`{name}`", *_final_means(entry), ours(entry, AVERAGE)]
        if lead:
            gain = cells.paired(per_seed(entries["vcbml"], AVERAGE), per_seed(entry, AVERAGE))
            row.append("" if name == "vcbml" else gain)
        row += [ours(entry, "forgetting"), ours(entry, "calibration_error"), _components(entry)]
        rows.append(row)
    header = ("Mean", *lead, "Forgetting", "Calibration error")
    return markdown(("Method", *DOMAINS, *header, "Components"), rows)


def oracle(entries: Entries) -> str:
    rules = {
        "support": "The support set, as `vcbml` does",
        "query_loss": "**Oracle:** the loss on the query labels",
        "best": "**Oracle:** the best component for each episode",
    }
    rows = []
    for setting, entry in entries.items():
        seeds = [seed["oracle"] for seed in entry["seeds"].values() if "oracle" in seed]
        if not seeds:
            continue
        found = {rule: np.array([seed[rule] for seed in seeds]) for rule in rules}
        for rule, values in found.items():
            gain = cells.paired(values.mean(1), found["support"].mean(1))
            figures = [*percents(values.mean(0)), over_seeds(values.mean(1))]
            rows.append([setting, rules[rule], *figures, "" if rule == "support" else gain])
    return markdown(("Setting", "Components weighted by", *DOMAINS, "Mean", "Gain"), rows)


def _routed_home(entry: Entry) -> str:
    """The test episodes led by a component that had most of its training from their data set."""
    seeds = [seed for seed in by_domain(entry) if "episodes_routed" in seed]
    if not seeds:
        return ""
    led = np.array([seed["episodes_led"] for seed in seeds])
    homes = np.argmax([seed["episodes_routed"] for seed in seeds], axis=1)
    at_home = homes[:, None] == np.arange(led.shape[1])[None, :, None]
    return over_seeds((led * at_home).sum((1, 2)) / led.sum((1, 2)))


@by_entry("Method", *DOMAINS, "Mean", "By seed", "Forgetting", "Routed home")
def routed(method: str, entry: Entry) -> list[Any]:
    figures = ours(entry, AVERAGE), _each_seed(entry, AVERAGE), ours(entry, "forgetting")
    return [f"`{method}`", *_final_means(entry), *figures, _routed_home(entry)]


@by_entry("Method", "Seeds", "Online", "Final test mean", "Components")
def switching(method: str, entry: Entry) -> list[Any]:
    figures = ours(entry, "online_accuracy"), ours(entry, AVERAGE)
    return [f"`{method}`", len(entry["seeds"]), *figures, _components(entry)]
