"""The command line of `cljax.train`. JAX is imported only once the request is known to be good."""

import argparse
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import cljax
from cljax.checks import InputError, Setting, require, rule_of
from cljax.experiment.config import Config, Options, resolve
from cljax.experiment.presets import BENCHMARKS, BUDGETS
from cljax.experiment.store import folder
from cljax.experiment.stored_settings import request_after, resolve_over
from cljax.methods.registry import METHODS, method_named
from cljax.model.settings import GENERAL, OWN_DATA, flag, settings_of
from cljax.plugins import is_reference
from cljax.terminal import Parser, exit_status

_REQUEST = ("method", "benchmark", "sources", "budget", "seeds")
_HOSTS = ("distributed", "coordinator", "processes", "process_id")


def main(
    arguments: Sequence[str] | None = None,
    *,
    callback: Callable[[dict[str, Any]], None] | None = None,
) -> int:
    """Does what `python -m cljax.train` does with these arguments, and returns the exit status.

    Args:
        callback: Gets each row of scalars, as `--callback` does.
    """

    def command() -> None:
        request = parse(sys.argv[1:] if arguments is None else arguments)
        if request is not None:
            from cljax.experiment.run import train

            train(*request, callback)

    return exit_status(command)


def parse(arguments: Sequence[str]) -> tuple[Config, Options] | None:
    """The request, or None if it was only for a listing."""
    first = Parser(add_help=False, allow_abbrev=False)
    for name in ("method", "out", "config", "benchmark", "budget", "order", "time_column"):
        first.add_argument(flag(name))
    first.add_argument("--from", dest="parent")
    first.add_argument("--data", dest="sources", nargs="*")
    for name in ("--list", "--resume", "--regression"):
        first.add_argument(name, action="store_true")
    first.add_argument("-h", "--help", action="store_true")
    _add_host_flags(first.add_argument)
    known, _ = first.parse_known_args(arguments)
    if known.list:
        print(_listing())
        return None
    if is_reference(known.method or "") and (known.distributed or known.coordinator):
        from cljax.experiment import hosts

        # Importing the user's code may start JAX, after which no host can join.
        hosts.join(_options({n: v for n in _HOSTS if (v := getattr(known, n)) is not None}))
    earlier = _earlier(known)
    method = known.method or earlier.get("method") or _method_for_time(known)
    if known.method is None and is_reference(method or ""):
        raise InputError(f"that run's method is the code {method}: if you trust it, give --method")
    table = OWN_DATA | settings_of(method) if method else {}
    parser = _parser(method, table, _presets(method, known) if method and known.help else {})
    parsed, unknown = parser.parse_known_args(arguments)
    if method is None:
        raise InputError("choose a method with --method; --list shows them")
    for word in unknown:
        flags = (name for action in parser._actions for name in action.option_strings)
        plain = (name for name in flags if name.startswith("--") and not name.startswith("--no-"))
        require(f"flag of {method}", word.partition("=")[0], plain)

    values = {name: value for name, value in vars(parsed).items() if value is not None}
    given = {name: _read(name, table[name], values.pop(name)) for name in table if name in values}
    if (
        given.get("memory_per_class")
        and "memory_size" in given
        and method_named(method).sized_by_class
    ):
        raise InputError("give either --memory-size or --memory-per-class, not both")
    swept = [_read_sweep(method, table, text) for text in values.pop("sweep", [])]
    if len(sweep := dict(swept)) < len(swept):
        raise InputError("--sweep names a setting twice: put all its values in one NAME=A,B,C")
    typed = {name: values.pop(name) for name in _REQUEST if name in values}
    values.pop("config", None)
    if {"parent", "subtract"} & values.keys():
        typed |= _going_on(values.pop("parent", None), values.pop("subtract", []), typed)
        if sweep:
            raise InputError(
                "--sweep would choose on the new data alone, and so favour forgetting: try each "
                "value in a run of its own, or sweep a run on all the data"
            )
    options = _options(values)
    typed |= {"method": method, "given": given, "sweep": sweep}
    config = resolve_over(earlier, **typed)
    if (
        options.resume
        and options.out is None
        and folder.has_progress(path := folder.choose(config, options))
    ):
        config = resolve_over(folder.read_request(path), **typed)
    return config, options


def _options(values: dict[str, Any]) -> Options:
    for name, value in values.items():
        if rule := rule_of(Options.__annotations__[name]):
            rule.check(flag(name), value)
    options = Options(**values)
    if options.coordinator is None and {"processes", "process_id"} & set(values):
        raise InputError("--processes and --process-id need --coordinator HOST:PORT")
    if options.process_id >= options.processes:
        raise InputError(f"--process-id must be below --processes, which is {options.processes}")
    return options


def _presets(method: str, known: argparse.Namespace) -> dict[str, Any]:
    """The settings that a run with the typed benchmark, data and budget would have."""
    sources, budget = known.sources or (), known.budget or "cpu"
    return resolve(method, known.benchmark, sources=sources, budget=budget).settings


def _method_for_time(known: argparse.Namespace) -> str | None:
    """Rows in order of time have a default method, and other data have none."""
    preset = BENCHMARKS.get(known.benchmark)
    if known.time_column or (known.order or (preset and preset.defaults.get("order"))) == "given":
        return "sgd" if known.regression else "drift"
    return None


def _earlier(known: argparse.Namespace) -> dict[str, Any]:
    """The stored request from which settings that are not typed come, if there is one."""
    if known.resume and known.out and folder.has_progress(out := Path(known.out).expanduser()):
        return folder.read_request(out)
    if known.parent:
        if known.config:
            raise InputError("--from takes its settings from that run, so drop --config")
        return request_after(Path(known.parent).expanduser(), known.method)
    own = method_named(known.method).settings if known.method else {}
    if known.config and "config" not in own:
        return folder.read_config(Path(known.config).expanduser())
    return {}


def _going_on(run: str | None, subtract: list[str], typed: dict[str, Any]) -> dict[str, Any]:
    """A run that only subtracts has those files for its sources."""
    if run is None:
        raise InputError("--subtract takes examples out of a model: name it with --from")
    if "sources" not in typed and not subtract:
        raise InputError("--from goes on with new data: name them with --data, or --subtract some")
    parent = {"run": str(Path(run).expanduser().resolve()), "subtract": subtract}
    if "sources" in typed:
        return {"parent": parent}
    return {"parent": parent | {"only_subtracts": True}, "sources": subtract}


def _parser(method: str | None, table: dict[str, Setting], presets: dict[str, Any]) -> Parser:
    parser = Parser(
        prog="python -m cljax.train",
        usage="%(prog)s --method NAME [--benchmark NAME | --data PATH...] [options] [settings]",
        description="Trains and tests one continual learning method on one benchmark.",
        epilog="With --method NAME, --help lists that method's settings too, with their "
        "defaults for the given --benchmark or --data, and --budget. A float setting takes one "
        "value, or a,b,c for one in each stage.",
        allow_abbrev=False,
    )
    add: Callable[..., Any] = parser.add_argument
    switch: dict[str, Any] = {"action": "store_true", "default": None}
    add("--version", action="version", version=f"cljax {cljax.__version__}")
    add("--list", help="list the methods and benchmarks", **switch)
    add("--method", metavar="NAME", help="a method or your module:factory (ordered rows: drift)")
    add("--benchmark", metavar="NAME", help="by default, a built-in one that needs no data")
    add(
        "--data",
        metavar="PATH",
        dest="sources",
        action="extend",
        nargs="+",
        help="your own data: a stage each",
    )
    add("--from", metavar="MODEL", dest="parent", help="go on from a run's folder or a saved file")
    add(
        "--subtract",
        metavar="PATH",
        action="extend",
        nargs="+",
        help="with --from: examples for a closed-form learner to erase first",
    )
    add("--budget", choices=BUDGETS, help="cpu by default; paper is the published setting")
    if "config" not in table:
        add("--config", metavar="FILE_OR_RUN_DIR", help="take the settings not typed from there")
    add("--data-dir", metavar="DIR", help="where named data sets are kept (or set CLJAX_DATA)")
    add("--seeds", metavar="N", type=int, nargs="+", help="one run for each (default: 0)")
    add("--sweep", metavar="NAME=A,B", action="extend", nargs="+", help="choose on validation data")
    add("--out", metavar="DIR", help="the run folder (default: a new one under runs/)")
    add("--resume", help="go on from the folder's checkpoints, with its settings", **switch)
    add("--checkpoint-seconds", metavar="S", type=float, help="time between saves (default: 60)")
    add("--tensorboard", help="also write the scalars for TensorBoard", **switch)
    add("--callback", metavar="MODULE:NAME", help="a function that gets each row of scalars")
    add = parser.add_argument_group("devices and hosts").add_argument
    add("--devices", metavar="N", type=int, help="how many devices to use (default: all)")
    add("--runs-per-device", metavar="N", type=int, help="seeds under one vmap (a CPU's is 1)")
    _add_host_flags(add)
    if method is not None:
        general = parser.add_argument_group("data, network and optimiser")
        own = parser.add_argument_group(f"settings of {method}")
        reading = parser.add_argument_group("with --data")
        taken = {name for action in parser._actions for name in action.option_strings}
        for name, setting in table.items():
            if flag(name) in taken:
                raise InputError(f"{method}'s setting {name} clashes with {flag(name)}: rename it")
            is_own = name in method_named(method).settings
            group = own if is_own else general if name in settings_of(method) else reading
            choices = f" It is {setting.rule.wanted}." if "one of" in setting.rule.wanted else ""
            default = presets.get(name, setting.default)
            shown = "chosen from the data" if default is None else repr(default)
            text = f"{setting.help}{choices} Default: {shown}.".replace("%", "%%")
            if setting.rule.type is bool:
                group.add_argument(flag(name), action=argparse.BooleanOptionalAction, help=text)
            else:
                group.add_argument(flag(name), metavar="X", help=text)
    return parser


def _add_host_flags(add: Callable[..., Any]) -> None:
    add(
        "--distributed",
        help="join the hosts of a Slurm job or TPU pod",
        action="store_true",
        default=None,
    )
    add("--coordinator", metavar="HOST:PORT", help="join other hosts through this address")
    add("--processes", metavar="N", type=int, help="with --coordinator: how many there are")
    add("--process-id", metavar="I", type=int, help="with --coordinator: which this one is")


def _read(name: str, setting: Setting, text: str | bool) -> Any:
    if isinstance(text, bool) or setting.rule.type is str:
        return text
    try:
        values = [setting.rule.type(word) for word in text.split(",")]
    except ValueError:
        raise InputError(f"{flag(name)} must be {setting.rule.wanted}, not {text!r}") from None
    return values if len(values) > 1 else values[0]


def _read_sweep(method: str, table: dict[str, Setting], text: str) -> tuple[str, list[float]]:
    name, equals, values = text.replace(" ", "").partition("=")
    if not equals:
        raise InputError(f"--sweep takes NAME=A,B,C, such as learning-rate=0.1,0.2, not {text!r}")
    name = name.replace("-", "_")
    require(f"setting of {method}", flag(name), map(flag, table))
    read = _read(name, table[name], values)
    return name, read if isinstance(read, list) else [read]


def _listing() -> str:
    lines = []
    for title, entries in (("methods", METHODS), ("benchmarks", BENCHMARKS)):
        for family in GENERAL:
            lines += ["", f"{family.capitalize()} {title}"]
            lines += [f"  {n:26}{e.summary}" for n, e in entries.items() if e.family == family]
    return "\n".join(lines[1:])
