"""Brings the arguments of a `Classifier`, in scikit-learn's forms, to what a `Trained` takes."""

import contextlib
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from sklearn.utils import _safe_indexing
from sklearn.utils.validation import check_array, column_or_1d

from cljax.checks import InputError, Kind, Setting, require
from cljax.data.limits import require_room
from cljax.data.readers import label_forms, objects
from cljax.data.schema import classes
from cljax.methods.registry import method_named
from cljax.model.examples import checked_weights
from cljax.model.settings import settings_of
from cljax.model.spec import Spec
from cljax.model.trained import Trained


def _offered(method: str) -> dict[str, Setting]:
    """A method's settings, less those that only a whole run has."""
    table = settings_of(method, own_data=True)
    found = {name: each for name, each in table.items() if not each.is_(Kind.RUN | Kind.CUTS)}
    return {name: each for name, each in found.items() if name != "encoder"}


def settings_from(method: Any, parameters: dict[str, Any]) -> dict[str, Any]:
    """A classifier's parameters as a spec's settings. None stands for the default."""
    if not isinstance(method, str):
        raise InputError(f"method must be a name, such as 'ranpac', not {method!r:.60}")
    if method_named(method).family != "stream":
        raise InputError(f"{method} learns from episodes: choose a stream method, such as ranpac")
    found, offered = {}, _offered(method)
    for name, value in parameters.items():
        require(f"setting of a Classifier with {method}", name, [*offered, "random_state"])
        if name == "random_state" or value is None:
            continue
        if name.endswith(("_column", "_columns")) and name not in method_named(method).settings:
            value = ",".join(map(str, np.ravel(value)))
        if np.ndim(value):
            raise InputError(f"{name} takes one value, not {value!r:.60}")
        found[name] = np.asarray(value).item()
        offered[name].rule.check(name, found[name])
    return found


def unlike_the_defaults(model: Trained) -> dict[str, Any]:
    """The parameters that would give a classifier the settings of a run's model."""
    spec = model.spec
    given = {"encoder": spec.general("encoder")}
    defaults, values = Spec.of(spec.method, given).settings, spec.inherited()
    names = [name for name in _offered(spec.method) if name not in spec.fitted]
    found = {name: values[name] for name in names if values[name] != defaults[name]}
    return found | ({"random_state": model.seed} if model.seed else {})


def examples_from(
    X: Any, y: Any, weights: Any, model: Trained | None = None
) -> tuple[Any, Any, Any]:
    """Inputs, labels and weights, less the rows of no weight, which must bring no class either."""
    y, X = labels_from(y, model), inputs_from(X, model)
    if weights is None:
        return X, y, None
    weights = checked_weights(weights, count_of(y))
    if weights.all() or isinstance(X, Mapping) or len(X) != len(weights):
        return X, y, weights
    rows = np.flatnonzero(weights)
    return _safe_indexing(X, rows), _safe_indexing(y, rows), weights[rows]


def count_of(y: Any) -> int:
    return y.shape[0] if hasattr(y, "shape") else len(y)


def labels_from(y: Any, model: Trained | None) -> Any:
    if y is None:
        raise InputError("Classifier requires y to be passed, but the target y is None")
    if (model and model.schema.several) or label_forms.sets_in(y):
        return y
    found = classes.as_array(y)
    if found.ndim == 1 and found.dtype.kind != "c":
        return found
    with _as_input_errors():
        return column_or_1d(found, warn=True)


def inputs_from(X: Any, model: Trained | None = None) -> Any:
    """Several inputs, as a `Trained` takes them. A string among them is never a table's path."""
    schema = model and model.schema
    if hasattr(X, "toarray"):
        remedy = "give fewer rows at a time, or fewer features"
        require_room(24 * np.prod(X.shape, dtype=float), "X as a dense array", remedy)
        X = X.toarray()
    elif isinstance(X, Mapping):
        return X if any(map(np.ndim, X.values())) else [X]
    elif objects.is_table(X):
        return X
    elif hasattr(X, "to_frame") and X.dtype.kind in "biuf":
        return X.to_frame()
    elif hasattr(X, "__array__") and not objects.is_picture(X):
        X = np.asarray(X)
    if isinstance(X, str | bytes) or not hasattr(X, "__len__") or getattr(X, "ndim", 1) == 0:
        raise InputError(f"X is one {type(X).__name__}: give a list, an array or a DataFrame")
    first = X[0] if len(X) else 0.0
    if isinstance(first, str) and schema and len(schema.columns) == 1 and not schema.images:
        return {schema.columns[0].name: list(X)}
    if isinstance(first, Mapping | str | os.PathLike) or objects.is_picture(first):
        return X
    if np.ndim(first) > 1 or _has_words(X):
        return X
    if not (isinstance(X, np.ndarray) and X.ndim == 2 and X.size and X.dtype.kind in "biuf"):
        with _as_input_errors():
            X = check_array(X, dtype=float, ensure_all_finite=False, estimator="Classifier")
    if schema and not (schema.header or schema.modality) and X.shape[1:] != schema.shape:
        raise InputError(
            f"X has {X.shape[1]} features, but Classifier is expecting {np.prod(schema.shape)} "
            "features as input: give the columns that it was fitted on"
        )
    return X


def _has_words(X: Any) -> bool:
    """Whether rows of cells hold any string, and so are a table's."""
    if isinstance(X, np.ndarray) and X.dtype.kind not in "OU":
        return False
    cells = np.asarray(X, object)
    return cells.ndim == 2 and any(isinstance(cell, str) for cell in cells.flat)


def modality_of(X: Any) -> str:
    """Whether a user's function is to be given texts or images."""
    found = objects.of_inputs(X, "X")
    if not found.frames:
        return "image"
    from cljax.data.schema import roles  # Arrow is slow to import.

    [table] = found.frames
    kinds = [roles.kind_of([table], name, roles.Options()) for name in table.columns]
    return "image" if "image" in kinds else "text"


@contextlib.contextmanager
def _as_input_errors() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise InputError(str(error)) from error


@contextlib.contextmanager
def in_own_words() -> Iterator[None]:
    """Errors name the command line's flags, and here those are a classifier's arguments."""

    def argument(flag: re.Match[str]) -> str:
        return "help(Classifier)" if flag[1] == "help" else flag[1].replace("-", "_")

    try:
        yield
    except InputError as error:
        message = re.sub(r"--encoder (\S+/[^\s,]+)", r"encoder='\1'", str(error))
        error.args = (re.sub(r"(?<![^ (])--([a-z][a-z-]*)", argument, message),)
        raise
