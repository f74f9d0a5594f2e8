"""Which runs can be compared, and what a reader should know before comparing them."""

import collections
from collections.abc import Sequence

from cljax.checks import Kind
from cljax.experiment.results_table import untested
from cljax.model.settings import GENERAL, OWN_DATA, flag
from cljax.studies.finished import Finished

Groups = dict[str, list[Finished]]
"""Runs under titles."""


def by_data(runs: Sequence[Finished]) -> Groups:
    """The runs that can be compared, under titles that say what tells the groups apart."""
    groups = collections.defaultdict(list)
    for run in runs:
        groups[run.data].append(run)

    def title(data: tuple[str, ...]) -> str:
        shared = set(data[1:]).intersection(*(other for other in groups if other[0] == data[0]))
        return ", ".join(part for part in data if part not in shared)

    return {title(data): members for data, members in groups.items()}


def by_memory(runs: Sequence[Finished]) -> Groups:
    """The runs with each memory, together with those that have none."""
    memories = sorted({run.memory for run in runs if run.memory})
    found = {each[1]: [run for run in runs if run.memory in (each, None)] for each in memories}
    return found or {"": list(runs)}


def comparable(runs: Sequence[Finished]) -> Groups:
    """A group for each kind of data, and for each memory if a name stands for several."""
    groups = {}
    for title, alike in by_data(runs).items():
        if len({run.name for run in alike}) == len(alike):
            groups[title] = alike
        else:
            groups |= {f"{title}, {memory}": each for memory, each in by_memory(alike).items()}
    return groups


def warnings(runs: Sequence[Finished]) -> list[str]:
    """How the runs of a group differ in what they were given, and what may understate one."""
    first, found = runs[0], []
    for index, run in enumerate(runs):
        for other, differences in _differences(run, runs[:index]).items():
            found.append(f"{run.name} differs from {other}: {', '.join(differences)}")
        if not run.repeats.keys() & first.repeats.keys():
            found.append(
                f"{run.name} shares no seed and class order with {first.name}, so nothing is paired"
            )
        if learnt := untested(run.results):
            found.append(f"{run.name} held nothing out of {learnt[0]}, so its tests are left out")
        sweep = run.results.get("sweep", {})
        for name, chosen in sweep.get("winner", {}).items():
            tried = sorted({values[name] for values in sweep["candidates"]})
            if len(tried) > 2 and chosen in (tried[0], tried[-1]):
                found.append(f"{run.name} chose {flag(name)} {chosen:g}, at the edge of its sweep")
    return found


def _differences(run: Finished, earlier: Sequence[Finished]) -> dict[str, list[str]]:
    """How a run differs from earlier ones, under their names.

    Each condition is held against the first run that has it, since a method may lack one.
    """
    found = collections.defaultdict(list)
    if earlier and run.results["domains"] != earlier[0].results["domains"]:
        found[earlier[0].name].append("other domains")
    elif earlier and _hashes(run) != _hashes(earlier[0]):
        found[earlier[0].name].append("other examples")
    others = {other.name: _conditions(other) for other in earlier}
    for name, own in _conditions(run).items():
        other = next((other for other in others if name in others[other]), None)
        if other is not None and own != others[other][name]:
            found[other].append(f"{flag(name)} {own} against {others[other][name]}")
    return found


def _conditions(run: Finished) -> dict[str, str]:
    """The settings that a fair comparison keeps equal, as text.

    They are the budget, the memory, and every general setting but those that each method may have
    tuned for itself. One that is off by default counts as off for a method that lacks it.
    """
    settings = run.results["config"]
    found = {name: settings[name] for name in ("budget", "memory_size") if name in settings}
    for name, setting in (OWN_DATA | GENERAL["stream"] | GENERAL["episodic"]).items():
        is_free = setting.is_(Kind.TUNED | Kind.ROUNDING)
        if not is_free and (name in settings or not setting.default):
            found[name] = settings.get(name, setting.default)
    if run.results["method"] == "joint":  # It always shuffles.
        found.pop("order", None)
    if run.memory is None:
        del found["memory_per_class"]
    return {name: str(value) or "none" for name, value in found.items()}


def _hashes(run: Finished) -> list[str]:
    return [data["sha256"] for data in run.results["config"]["data"].values()]
