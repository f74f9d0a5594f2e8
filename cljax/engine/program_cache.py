"""Traced programs on the disk, so that a later command need not trace them again.

JAX's own cache stores what the compiler makes of a traced program. This one stores the traced
program, under a hash of everything that a trace depends on: cljax's source, the libraries that it
calls, JAX's configuration, the devices, and the arguments' shapes and static values. A program
with any part that cannot be named in that way, such as a user's function, is never stored.

Without it, a warm command would trace its steps again, which for `vcbml` adds about two fifths.
"""

import contextlib
import dataclasses
import hashlib
import json
import os
import sys
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.export

import cljax
from cljax.checks import RunFailed
from cljax.io import atomic
from cljax.types import Tree

_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "chex", "numpy")
_NODE_PACKAGES = ("cljax", "optax", "flax")
_SETTINGS = ("FLAX_", "JAX_", "XLA_")
_descriptions: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()


class _Unnamed(Exception):
    """Something has no name that would mean the same in another process."""


def describe(function: Callable[..., Any], description: Any) -> None:
    """Declares that cljax's source and these JSON data decide all that a closure does."""
    _descriptions[function] = json.dumps(description, sort_keys=True)


class ProgramCache:
    """A folder of traced programs.

    Args:
        since: When the process began to import code, by `time.time`. If a source file is newer,
            the code in memory may not be the code on the disk, and the cache does nothing.
    """

    def __init__(self, folder: Path, since: float) -> None:
        self._folder, self._since = folder, since
        self._code: str | None = None

    def key(self, arguments: Tree, *rest: Any) -> str | None:
        """A program's name, given its abstract arguments and whatever else sets it apart."""
        leaves, structure = jax.tree.flatten(arguments)
        try:
            if self._code is None:
                self._code = _code_digest(self._since)
            parts = [self._code, _text(structure), _text(rest)]
        except _Unnamed:
            return None
        parts += [f"{leaf.shape}{leaf.dtype}{leaf.sharding}" for leaf in leaves]
        parts += [f"{device.platform} {device.device_kind}" for device in jax.devices()]
        parts += map(repr, sorted(jax.config.values.items()))
        parts += sorted(f"{k}={v}" for k, v in os.environ.items() if k.startswith(_SETTINGS))
        return hashlib.sha256("\n".join(parts).encode()).hexdigest()

    def load(self, key: str) -> tuple[jax.export.Exported, Any] | None:
        """A stored program of flat arguments, and the tree structure of its results."""
        try:
            return _decoded(key, (self._folder / key).read_bytes())
        except Exception:  # It is missing or damaged, and tracing makes it again.
            return None

    def store(self, key: str, exported: jax.export.Exported, structure: Any) -> Any:
        """Stores a program if it can, and returns what `load` would, or else None."""
        try:
            outline = json.dumps(_outline(structure)).encode()
            body = outline + b"\n" + bytes(exported.serialize())
            content = _checksum(key, body) + b"\n" + body
            found = _decoded(key, content)
            if found[1] != structure or _code_digest(self._since) != self._code:
                return None
        except _Unnamed:
            return None
        with contextlib.suppress(OSError, RunFailed):  # The run needs no cache.
            self._folder.mkdir(parents=True, exist_ok=True)
            atomic.write_bytes(self._folder / key, content)
        return found


def _decoded(key: str, content: bytes) -> tuple[jax.export.Exported, Any]:
    checksum, body = content.split(b"\n", 1)
    if checksum != _checksum(key, body):
        raise ValueError("the checksum does not match")
    outline, program = body.split(b"\n", 1)
    structure = jax.tree.structure(_example(json.loads(outline)))
    return jax.export.deserialize(bytearray(program)), structure


def _checksum(key: str, body: bytes) -> bytes:
    return hashlib.sha256(key.encode() + body).hexdigest().encode()


def _code_digest(since: float) -> str:
    """A hash of cljax's source, and of the libraries' versions and their files' sizes and times."""
    digest = hashlib.sha256(sys.version.encode())
    for name in ("cljax", *_LIBRARIES):
        module = cljax if name == "cljax" else __import__(name)
        digest.update(f"{name} {module.__version__}".encode())
        for folder, inner, files in os.walk(module.__path__[0]) if name != "numpy" else ():
            inner[:] = sorted(set(inner) - {"__pycache__"})
            for file in sorted(file for file in files if file.endswith(".py")):
                try:
                    status = os.stat(path := os.path.join(folder, file))
                    own = Path(path).read_bytes() if name == "cljax" else None
                except OSError as error:
                    raise _Unnamed from error
                if max(status.st_mtime, status.st_ctime) > since:
                    raise _Unnamed
                digest.update(f"{path} {status.st_size}".encode())
                digest.update(str(status.st_mtime_ns).encode() if own is None else own)
    return digest.hexdigest()


def _text(value: Any) -> str:
    """A static value, in words that mean the same in every process with the same code."""
    if value is None or type(value) in (bool, int, float, str):
        return repr(value)
    if type(value) in (tuple, list):
        return f"[{', '.join(map(_text, value))}]"
    if isinstance(value, jax.tree_util.PyTreeDef):
        return _text((value.node_data(), value.children()))
    if isinstance(value, type):
        return f"{value.__module__}:{value.__qualname__}"
    if dataclasses.is_dataclass(value):
        return _text([type(value), *(getattr(value, f.name) for f in dataclasses.fields(value))])
    if isinstance(value, type(_text)):
        if value in _descriptions:
            return _descriptions[value]
        if value.__module__.startswith("cljax.") and "<" not in value.__qualname__:
            return f"{value.__module__}:{value.__qualname__}"
    raise _Unnamed


def _outline(structure: Any) -> Any:
    """A tree structure as JSON data."""
    if (node := structure.node_data()) is None:
        return 0
    kind, children = node[0], list(map(_outline, structure.children()))
    if kind is type(None):
        return None
    if kind in (tuple, list):
        return [kind.__name__, None, children]
    if kind is dict and all(type(name) is str for name in node[1]):
        return ["dict", node[1], children]
    names, static = _fields(kind)
    values = dict(zip(static, node[1] if static else (), strict=True))
    if len(names) != len(children) or {*map(type, values.values())} - {bool, int, float, str}:
        raise _Unnamed
    return [f"{kind.__module__}:{kind.__qualname__}", names, children, values]


def _example(outline: Any) -> Tree:
    """A tree that has an outline. Its nodes are records of modules that are already imported."""
    if not outline:
        return outline
    name, names, children = outline[0], outline[1], list(map(_example, outline[2]))
    if name in ("tuple", "list"):
        return tuple(children) if name == "tuple" else children
    fields = dict(zip(names, children, strict=True))
    if name == "dict":
        return fields
    module, _, name = name.partition(":")
    kind: Any = getattr(sys.modules.get(module), name, None)
    if (list(fields), list(outline[3])) != _fields(kind):
        raise _Unnamed
    return kind(**fields, **outline[3])


def _fields(kind: Any) -> tuple[list[str], list[str]]:
    """The names of a record's children, and of its static values."""
    if isinstance(kind, type) and kind.__module__.split(".")[0] in _NODE_PACKAGES:
        if dataclasses.is_dataclass(kind):
            static = {f.name: f.metadata.get("static") for f in dataclasses.fields(kind)}
            return [n for n in static if not static[n]], [n for n in static if static[n]]
        if issubclass(kind, tuple) and hasattr(kind, "_fields"):
            return list(kind._fields), []
    raise _Unnamed
