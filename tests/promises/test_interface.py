"""Every public name, argument and flag of a release is still there, or is in the changelog."""

import json
import re
from pathlib import Path

import pytest

from tests.helpers import ROOT
from tests.promises import pin

RELEASES = sorted(Path(__file__).parent.glob("*.json"))
CHANGELOG = (ROOT / "CHANGELOG.md").read_text("utf-8")
every_release = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.stem)


def pinned(release, part):
    return json.loads(release.read_text("utf-8"))[part]


def broken_calls(old, new):
    """The arguments through which a call written for `old` would fail on `new`."""

    def positional(arguments):
        return [each.rstrip("=") for each in arguments if each[0] not in ":*"]

    was, now = ({each.strip(":="): each[-1] == "=" for each in side} for side in (old, new))
    moved = [a for i, a in enumerate(positional(old)) if positional(new)[i : i + 1] != [a]]
    required = [a for a, optional in now.items() if not optional and was.get(a, a[0] != "*")]
    return sorted({*moved, *required, *was.keys() - now.keys()})


def announced(*words, changelog=CHANGELOG):
    """Whether one bullet of the changelog names all of these, as code."""
    for bullet in re.split(r"\n- ", changelog)[1:]:
        code = " ".join(re.findall(r"`([^`]+)`", bullet))
        if set(words) <= set(re.findall(r"[\w-]+", code)):
            return True
    return False


def test_only_a_bullet_that_names_a_removal_announces_it():
    changelog = (
        "`top`\n\n- `data.aligned` and `--spare-classes` are gone.\n- So is\n  `ranpac(bias=)`."
    )
    for words in (["aligned"], ["--spare-classes"], ["ranpac", "bias"]):
        assert announced(*words, changelog=changelog)
    for words in (["top"], ["gone"], ["align"], ["--spare"], ["aligned", "bias"]):
        assert not announced(*words, changelog=changelog)


@every_release
def test_names_and_arguments(release):
    now, breaks = pin.public_names(), []
    for name, arguments in pinned(release, "names").items():
        parent, _, short = name.rpartition(".")
        if name in now:
            broken = broken_calls(arguments, now[name])
            breaks += [
                f"{name}({each})" for each in broken if not announced(short, each.strip("*"))
            ]
        elif not announced(short):
            went_with_its_class = parent not in now and announced(parent.rpartition(".")[2])
            if not (went_with_its_class and parent in pinned(release, "names")):
                breaks.append(name)
    assert not breaks


def test_that_comparison_notices_each_kind_of_break():
    er = pinned(RELEASES[0], "names")["er"]
    assert er[:3] == ["model", "optimizer", ":memory_size="]
    assert broken_calls(er, [*er, ":new="]) == []
    assert broken_calls(er, [*er, ":new"]) == ["new"]
    assert broken_calls(er, er[:2] + er[3:]) == ["memory_size"]
    assert broken_calls(er, [*er[:2], ":memory_size", *er[3:]]) == ["memory_size"]
    assert broken_calls(er, [er[1], er[0], *er[2:]]) == ["model", "optimizer"]


@every_release
def test_methods_and_benchmarks(release):
    now = pin.listed()
    for heading, names in pinned(release, "list").items():
        assert not [name for name in names if name not in now[heading] and not announced(name)]


@pytest.fixture(scope="module")
def commands():
    return pin.commands()


@every_release
def test_flags_and_their_values(release, commands):
    breaks = []
    for command, flags in pinned(release, "flags").items():
        for flag, values in flags.items():
            if flag in commands[command]:
                lost = set(values) - set(commands[command][flag])
                breaks += [(command, flag, value) for value in lost if not announced(flag, value)]
            elif not (announced(flag) or announced(flag.replace("--no-", "--"))):
                breaks.append((command, flag))
    assert not breaks
