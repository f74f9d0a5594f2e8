"""A hash of a user's function, which changes when the function is edited.

It covers the function's code, and the user's other functions and the values that this code reaches.
It leaves out comments, line numbers and the rest of the file, so most edits of a script keep it.
"""

import contextlib
import dis
import functools
import hashlib
import itertools
import site
import sys
import sysconfig
import types
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

_PLAIN = (types.NoneType, bool, int, float, complex, str, bytes)
_INSTALLED = (sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages())


def fingerprint(value: Any) -> str:
    """Equal in every process that runs the same code with the same values."""
    return _digest(value, {})


def _digest(value: Any, met: dict[int, Any]) -> str:
    if isinstance(value, _PLAIN):
        return repr(value)
    if isinstance(value, set | frozenset):  # Its order differs between processes.
        return repr(sorted(map(fingerprint, value)))
    if not isinstance(value, tuple):  # Python may or may not share equal tuples.
        if id(value) in met:
            return "again"
        met[id(value)] = value  # Holding the value keeps its id from being used again.
    digest = hashlib.sha256(type(value).__qualname__.encode())
    for part in _parts(value):
        digest.update(_digest(part, met).encode() + b",")
    return digest.hexdigest()


def _parts(value: Any) -> Iterator[Any]:
    """What a value is made of. Of an installed library's objects, only a name is taken."""
    if isinstance(value, list | tuple):
        yield from value
    elif isinstance(value, dict):
        yield from value.items()
    elif isinstance(value, np.ndarray | np.generic | jax.Array):
        array = np.asarray(value)
        yield array.shape
        yield array.tolist() if array.dtype.hasobject else hashlib.sha256(array.tobytes()).digest()
    elif isinstance(value, types.CodeType):
        yield from (value.co_code, value.co_names, value.co_consts)
    elif isinstance(value, functools.partial):
        yield from (value.func, value.args, value.keywords)
    elif isinstance(value, types.MethodType):
        yield from (value.__func__, value.__self__)
    elif isinstance(value, types.FunctionType) and _is_the_users(_home_of(value)):
        yield from (value.__code__, value.__defaults__, value.__kwdefaults__, _reached(value))
    elif isinstance(value, types.ModuleType):
        yield _attributes(value) if _is_the_users(value.__name__) else value.__name__
    elif isinstance(value, type):
        own = _is_the_users(value.__module__)
        yield (value.__bases__, _attributes(value)) if own else value.__qualname__
    elif _is_the_users(type(value).__module__):
        yield from (type(value), _attributes(value))
    elif callable(value):  # A decorator such as `jax.jit` may hold a function of the user's.
        yield from (getattr(value, "__qualname__", None), getattr(value, "__wrapped__", None))


def _attributes(value: Any) -> dict[str, Any]:
    found = getattr(value, "__dict__", {})
    return {name: found[name] for name in found if name == "__call__" or name[:2] != "__"}


def _reached(function: types.FunctionType) -> dict[str, Any]:
    """The variables outside a function that it reads. A list that it adds to is only its log."""
    steps = list(_instructions(function.__code__))
    names = [step.argval for step in steps if step.opname == "LOAD_GLOBAL"]
    found = {name: function.__globals__.get(name) for name in names}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            found[name] = cell.cell_contents
    for load, then in itertools.pairwise(steps):
        if load.opname in ("LOAD_GLOBAL", "LOAD_DEREF") and then.argval in ("append", "extend"):
            found.pop(load.argval, None)
    return found


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _instructions(constant)


def _home_of(function: types.FunctionType) -> str:
    """The module that holds its code. `functools.wraps` overwrites `__module__`."""
    return function.__globals__.get("__name__", "")


def _is_the_users(module: str) -> bool:
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    is_library = module.partition(".")[0] in (*sys.stdlib_module_names, "cljax")
    return not is_library and not file.startswith(_INSTALLED)
