"""Named ranges for settings, shared by the Python API and the command line.

A factory annotates each setting with one of the aliases below. `checked` enforces them on a
call, and the command line reads the same annotations. This module does not import JAX.
"""

import contextlib
import difflib
import enum
import functools
import inspect
import math
import numbers
import struct
import sys
import typing
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal, ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")

_DAMAGE = (
    OSError,
    EOFError,
    ValueError,
    RuntimeError,
    zlib.error,
    zipfile.BadZipFile,
    struct.error,
)


class InputError(ValueError):
    """Bad settings or data. The message names the cause and, where there is one, the remedy."""


class TooLarge(InputError):
    """Work that needs more memory than a device has."""


class RunFailed(Exception):
    """A run that began did not finish. The message says why, and what to do."""


class Stopped(RunFailed):
    """A run was asked to stop, and has saved itself."""


class Kind(enum.Flag):
    """What a setting is for, and so how runs and models treat it. It may be of several kinds."""

    PLAIN = 0
    READS = enum.auto()
    """It says how a user's files are read, and is an option of `cljax.data.read`."""
    CUTS = enum.auto()
    """It says how one run's data are cut, so a run that goes on from it does not inherit it."""
    FEEDS = enum.auto()
    """It is an argument of the stream."""
    FIXED = enum.auto()
    """It decides what a state's numbers mean, so a model cannot go on with another value."""
    TRAINS = enum.auto()
    """Only a method with an optimiser has it."""
    ENCODES = enum.auto()
    """Only a model with an encoder has a use for it."""
    CODE = enum.auto()
    """It may name a user's code."""
    TRACED = enum.auto()
    """It is a float that the learner takes, so it may be swept, and may differ by stage."""
    STAGED = enum.auto()
    """It is a whole number that may differ by stage."""
    EXACT = enum.auto()
    """It is a float that is traced only if swept, for its digits or for the work that 0 saves."""
    BY_LAYER = enum.auto()
    """In Python it may be a dict, with a value of at least 0 for each of a network's layers."""
    ROUNDING = enum.auto()
    """It changes how a result is computed, but only its rounding, so a resumed run may too."""
    RUN = enum.auto()
    """It is about a whole run and its tests, so a model that is given rows has no use for it."""
    TUNED = enum.auto()
    """A fair comparison lets it differ from one method to the next."""
    SHOWN = enum.auto()
    """A run always prints it."""


@dataclass(frozen=True)
class Rule:
    """The type of a setting, the values that it may take, and its kind."""

    type: Any
    wanted: str
    holds: Callable[[Any], bool] = field(repr=False)
    kind: Kind = Kind.PLAIN

    def check(self, name: str, value: Any) -> None:
        types: dict[Any, Any] = {int: numbers.Integral, float: numbers.Real}
        if not (isinstance(value, types.get(self.type, self.type)) and self.holds(value)):
            raise InputError(f"{name} must be {self.wanted}, not {value!r}")


@dataclass(frozen=True)
class Setting:
    """A setting that the command line offers as a flag."""

    rule: Rule
    default: Any
    help: str

    def is_(self, kind: Kind) -> bool:
        """Whether it is of any of these kinds."""
        return bool(self.rule.kind & kind)


def one_of(*choices: str) -> Rule:
    return Rule(str, "one of " + ", ".join(choices), lambda v: v in choices)


def rule_of(annotation: Any) -> Rule | None:
    """The rule that an annotation states, if it states one."""
    if annotation is bool:
        return Rule(bool, "true or false", lambda _: True)
    if typing.get_origin(annotation) is Literal:
        return one_of(*typing.get_args(annotation))
    return next((r for r in getattr(annotation, "__metadata__", ()) if isinstance(r, Rule)), None)


TEXT = Rule(str, "text", lambda _: True)
Count = Annotated[int, Rule(int, "a whole number of at least 1", lambda v: v >= 1)]
Natural = Annotated[int, Rule(int, "a whole number of at least 0", lambda v: v >= 0)]
Seed = Annotated[int, Rule(int, "a whole number from 0 to 4294967295", lambda v: 0 <= v < 2**32)]
Real = Annotated[Any, Rule(float, "a finite number", math.isfinite)]
Positive = Annotated[Any, Rule(float, "a number above 0", lambda v: 0 < v < math.inf)]
Weight = Annotated[Any, Rule(float, "a number of at least 0", lambda v: 0 <= v < math.inf)]
Fraction = Annotated[Any, Rule(float, "a number from 0 to 1", lambda v: 0 <= v <= 1)]
Share = Annotated[Any, Rule(float, "a number of at least 0 and below 1", lambda v: 0 <= v < 1)]
Probability = Annotated[Any, Rule(float, "a number above 0 and below 1", lambda v: 0 < v < 1)]


def of_kind(annotation: Any, kind: Kind) -> Rule:
    """A rule, or the one that an annotation states, with a further kind."""
    rule = rule_of(annotation) or annotation
    return replace(rule, kind=rule.kind | kind)


FixedWeight = Annotated[Any, of_kind(Weight, Kind.FIXED)]
FixedPositive = Annotated[Any, of_kind(Positive, Kind.FIXED)]
Level = Annotated[Any, of_kind(Probability, Kind.EXACT)]
"""A quantile's level, which may be too near 1 for a float32."""
CostlyWeight = Annotated[Any, of_kind(Weight, Kind.EXACT)]
"""The weight of a costly term, which is not computed at 0."""
Rates = Annotated[Any, of_kind(Positive, Kind.BY_LAYER)]
"""An inner loop's step size, or one for each layer."""
Steps = Annotated[int, of_kind(Count, Kind.STAGED)]
"""The length of an inner loop."""
ChunkSize = Annotated[int, of_kind(Natural, Kind.ROUNDING)]
"""The episodes computed at once. On the command line, it counts for one device."""
AtOnce = Annotated[int, of_kind(Count, Kind.ROUNDING)]
"""The examples computed at once."""
Speed = Annotated[bool, of_kind(bool, Kind.ROUNDING)]
"""A switch that trades time for memory."""
Vectorize = Annotated[str, of_kind(Literal["auto", "always", "never"], Kind.ROUNDING)]


@contextlib.contextmanager
def blaming(name: object, remedy: str) -> Iterator[None]:
    """Turns the many ways in which libraries report a damaged file into one line."""
    try:
        yield
    except InputError:
        raise
    except _DAMAGE as error:
        cause = getattr(error, "strerror", None) or str(error).partition("\n")[0][:200]
        raise InputError(f"cannot read {name} ({cause}): {remedy}") from error


def warn(text: str) -> None:
    """A Python warning that points at the caller's own line, however deep in cljax it arises."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(("cljax.", "contextlib")):
        frame, level = frame.f_back, level + 1
    warnings.warn(text, stacklevel=level)


def listed(names: Sequence[str], most: int = 8) -> str:
    """Some names for a message, on one line."""
    shown = ", ".join(" ".join(name.split())[:60] for name in names[:most])
    return shown + (f" and {len(names) - most:,} more" if len(names) > most else "")


def require(kind: str, name: str, known: Iterable[str]) -> None:
    known = list(known)
    if name not in known:
        close = difflib.get_close_matches(name, known, 1, 0.75)
        every = f"there are {', '.join(known)}" if len(known) <= 20 else "see --help"
        hint = f"did you mean {close[0]}?" if close else every
        raise InputError(f"{name!r} is not a {kind}: {hint}")


def _check_argument(name: str, rule: Rule, value: Any) -> None:
    is_array = hasattr(value, "shape") and not isinstance(value, numbers.Number)
    if rule.kind & Kind.BY_LAYER and isinstance(value, Mapping):
        for layer, own in value.items():
            _check_argument(f"{name}[{layer!r}]", of_kind(Weight, Kind.BY_LAYER), own)
    elif not (rule.type is float and is_array):
        rule.check(name, value)


def checked(function: Callable[P, R]) -> Callable[P, R]:
    """Checks keyword arguments against their annotations. Float settings may be arrays."""
    signature = inspect.signature(function)
    parameters = signature.parameters

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        for name, value in kwargs.items():
            if name in parameters and (rule := rule_of(parameters[name].annotation)):
                _check_argument(name, rule, value)
        return function(*args, **kwargs)

    def plain(parameter: inspect.Parameter) -> inspect.Parameter:
        """`help` shows a range as its plain type."""
        rule, is_range = rule_of(parameter.annotation), typing.get_origin(parameter.annotation)
        return (
            parameter.replace(annotation=rule.type) if rule and is_range is Annotated else parameter
        )

    shown = signature.replace(parameters=list(map(plain, parameters.values())))
    wrapper.__signature__ = shown  # type: ignore[attr-defined]
    return wrapper
