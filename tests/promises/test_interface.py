"""Every public name, argument and flag of a release is still there."""

import json
from pathlib import Path

import pytest

from tests.promises import pin

RELEASES = sorted(Path(__file__).parent.glob("*.json"))
pytestmark = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.stem)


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


def test_names_and_arguments(release):
    names, now = pinned(release, "names"), pin.public_names()
    assert not names.keys() - now.keys()
    assert not {name: bad for name in names if (bad := broken_calls(names[name], now[name]))}


def test_that_comparison_notices_each_kind_of_break(release):
    er = pinned(release, "names")["er"]
    assert er[:3] == ["model", "optimizer", ":memory_size="]
    assert broken_calls(er, [*er, ":new="]) == []
    assert broken_calls(er, [*er, ":new"]) == ["new"]
    assert broken_calls(er, er[:2] + er[3:]) == ["memory_size"]
    assert broken_calls(er, [*er[:2], ":memory_size", *er[3:]]) == ["memory_size"]
    assert broken_calls(er, [er[1], er[0], *er[2:]]) == ["model", "optimizer"]


def test_methods_and_benchmarks(release):
    now = pin.listed()
    for heading, names in pinned(release, "list").items():
        assert set(names) <= set(now[heading])


def test_flags_and_their_values(release):
    now = pin.commands()
    for command, flags in pinned(release, "flags").items():
        assert not flags.keys() - now[command].keys(), command
        for flag, values in flags.items():
            assert set(values) <= set(now[command][flag]), (command, flag)
