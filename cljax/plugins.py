"""Users' own code, named on the command line. This module does not import JAX."""

import functools
import importlib
import importlib.util
import inspect
import sys
import traceback
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, TypeVar

from cljax.checks import InputError, one_of

F = TypeVar("F", bound=Callable[..., Any])


def method(family: Literal["stream", "episodic"]) -> Callable[[F], F]:
    """Marks whether a factory's learner takes batches, the default, or episodes."""
    one_of("stream", "episodic").check("a method's family", family)

    def mark(factory: F) -> F:
        factory.family = family  # type: ignore[attr-defined]
        return factory

    return mark


def is_reference(text: str) -> bool:
    return ":" in text


@functools.cache
def imported(reference: str) -> Any:
    """What "package.module:name" or "path/to/file.py:name" refers to."""
    place, _, name = reference.rpartition(":")
    if not (place and name):
        raise InputError(f"{reference!r} should be package.module:name or file.py:name")
    try:
        module = (
            _from_file(Path(place)) if place.endswith(".py") else importlib.import_module(place)
        )
    except Exception as error:  # Importing runs the user's code, which may raise anything.
        frames = traceback.extract_tb(error.__traceback__)
        own = [f for f in frames[1:] if f.filename != __file__ and "importlib" not in f.filename]
        where = f" at line {own[0].lineno} of {own[0].filename}" if own else ""
        raise InputError(
            f"cannot import {place}: {type(error).__name__}: {error}{where}"
        ) from error
    if not hasattr(module, name):
        raise InputError(f"{place} has nothing named {name!r}")
    return getattr(module, name)


def imported_function(reference: str) -> Callable[..., Any]:
    if not callable(found := imported(reference)):
        raise InputError(f"{reference} should be a function, not {found!r:.60}")
    return found


def takes(function: Callable[..., Any], name: str) -> bool:
    return name in inspect.signature(function).parameters


def _from_file(path: Path) -> Any:
    path = path.expanduser().resolve()
    name = f"{path.stem}_{zlib.crc32(bytes(path)):x}"
    if name not in sys.modules:
        spec: Any = importlib.util.spec_from_file_location(name, path)
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        sys.path.append(str(path.parent))  # For the files beside it, as when it runs as a script.
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
