"""Any stream method as a scikit-learn estimator."""

import math
import os
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.validation import check_is_fitted

from cljax.checks import InputError, Natural, require, rule_of
from cljax.data.readers.contents import Options
from cljax.experiment import build_data
from cljax.experiment.config import Config, resolve
from cljax.experiment.flags import TRAINING
from cljax.methods.registry import method_named
from cljax.serving.estimator import archive, featuriser
from cljax.serving.estimator.class_table import ClassTable, as_labels
from cljax.serving.estimator.knowledge import Knowledge
from cljax.serving.estimator.scaler import Scaler
from cljax.serving.estimator.stepper import Stepper

_READING = (
    "image_size",
    "text_column",
    "category_columns",
    "ignore_columns",
    "date_order",
    "decimal",
)
_OWN = {"random_state": 0, "standardize": True, "spare_categories": 16}
_GENERAL = [name for name in TRAINING if name not in ("schedule", "lora_rank", "lora_alpha")]


class Classifier(ClassifierMixin, BaseEstimator):
    """A classifier that keeps learning: any of cljax's stream methods, as scikit-learn's estimator.

    Inputs are arrays, DataFrames, lists of records, lists of texts, or lists of images or of their
    paths. Labels may be of any type, and new ones may come at any time.

    Args:
        method: A stream method's name, or your own as "package.module:factory".
        encoder: For texts and images: a pretrained encoder's name or folder, an `Encoder`, or a
            function from a list of inputs to their features.
        settings: The method's own, such as `ridge` or `memory_size`; `batch_size` and `task_free`;
            for a gradient method, the network's and the optimiser's, such as `width`,
            `learning_rate` and `epochs`; `image_size`, `text_column`, `category_columns`,
            `ignore_columns`, `date_order` and `decimal`, as in `data.read`; `random_state`;
            `standardize`, which scales raw features by the examples so far; and
            `spare_categories`, the room in each column for categories that come later.

    Attributes:
        classes_: The labels so far, sorted if they can be. `predict_proba` follows this order.

    Examples:
        >>> birds = Classifier("slda").partial_fit([[1.0], [2.0], [9.0]], ["tit", "tit", "owl"])
        >>> birds.partial_fit([[30.0]], ["swan"]).predict([[0.0], [28.0]]).tolist()
        ['tit', 'swan']
    """

    def __init__(self, method: str = "ranpac", encoder: Any = None, **settings: Any) -> None:
        self.method, self.encoder, self._settings = method, encoder, settings

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """The method, the encoder, and the settings that were given."""
        return {"method": self.method, "encoder": self.encoder, **self._settings}

    def set_params(self, **params: Any) -> Self:
        """Sets any of the constructor's arguments. The next `fit` or `partial_fit` checks them."""
        for name in {"method", "encoder"} & params.keys():
            setattr(self, name, params.pop(name))
        self._settings = self._settings | params
        return self

    def fit(self, X: Any, y: Any) -> Self:
        """Starts afresh. By default, a gradient method takes enough passes for 300 steps."""
        config, labels = _configured(self.get_params()), as_labels(y)
        known, x = self._first(config, X, labels, ClassTable(np.empty(0)))
        known.learn(x, known.classes.numbered(labels), known.stepper.config.general("epochs"))
        known.settle()
        return self._knowing(known)

    def partial_fit(self, X: Any, y: Any, classes: Any = None) -> Self:
        """Learns from one row or many, in one pass unless `epochs` is set.

        To a method that needs boundaries, each call is a stage.

        Args:
            classes: Labels to have a column for already. It is never needed.
        """
        labels, fitted = as_labels(y), self.__sklearn_is_fitted__()
        table = self._known.classes if fitted else ClassTable(np.empty(0))
        if classes is not None:
            table = table.with_labels(as_labels(classes, "classes"), declared=True)
        if fitted:
            known = self._following_parameters()
            reader, x = known.featuriser.read(X, learn=True)
            _check_lengths(x, labels)
            known.classes, known.featuriser = table.with_labels(labels), reader
        else:
            known, x = self._first(_configured(self.get_params()), X, labels, table)
        known.learn(x, known.classes.numbered(labels), self._settings.get("epochs") or 1)
        return self._knowing(known)

    def subtract(self, X: Any, y: Any) -> Self:
        """Unlearns examples that a closed-form method has met, such as some with a wrong label."""
        labels, x = as_labels(y), self._features(X)
        _check_lengths(x, labels)
        for label in labels:
            if label not in self._known.classes.numbers:
                raise InputError(f"no example has had the label {label!r}, so none is subtracted")
        self._known.subtract(x, self._known.classes.numbered(labels))
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        """Each class's probability [N, classes], as float32, in the order of `classes_`."""
        x = self._features(X)
        return self._known.answers(x)["probabilities"][:, self._known.classes.order]

    def predict(self, X: Any) -> np.ndarray:
        """The likeliest label of each input [N]."""
        best = self.predict_proba(X).argmax(1)
        return self.classes_[best]

    def novelty(self, X: Any) -> np.ndarray:
        """How unlike every known class each input is [N], as `Answer.novelty` has it."""
        x = self._features(X)
        return self._known.answers(x)["novelty"]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one file, with no pickle. Of an encoder, it holds the name and the hash."""
        check_is_fitted(self)
        parameters = {"method": self.method, **self._settings}
        archive.write(Path(path).expanduser(), parameters, self._following_parameters())

    @classmethod
    def load(
        cls, path: str | os.PathLike[str], *, encoder: Any = None, allow_import: bool = False
    ) -> Self:
        """What `save` wrote, ready to predict and to go on learning.

        Args:
            encoder: The function that it was fitted with, or the folder that its encoder is in now.
            allow_import: Import your own code that it names. Allow it only for a file you trust.
        """
        parameters, known = archive.read(Path(path).expanduser(), encoder, allow_import)
        return cls(encoder=known.featuriser.encoder, **parameters)._knowing(known)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_known")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = True
        return tags

    def _first(
        self, config: Config, X: Any, labels: np.ndarray, table: ClassTable
    ) -> tuple[Knowledge, np.ndarray]:
        own = _OWN | self._settings
        options = Options().changed(**{name: own[name] for name in _READING if name in own})
        reader, x = featuriser.first_reading(X, self.encoder, options, own["spare_categories"])
        _check_lengths(x, labels)
        config = build_data.fitted_to(config, x.shape[1:], len(x))
        dtype = "float32" if x.dtype.kind == "f" else x.dtype.name
        scaler = Scaler.empty(reader.raw(x) & own["standardize"])
        waits = scaler.marks.any() and not config.needs.optimizer
        return Knowledge(
            featuriser=reader,
            classes=table.with_labels(labels),
            scaler=scaler,
            stepper=Stepper(config=config, shape=x.shape[1:], dtype=dtype),
            waiting=(x[:0], np.empty(0, np.int32)) if waits else None,
        ), x

    def _knowing(self, known: Knowledge) -> Self:
        self._known, self._parameters = known, self.get_params()
        self.classes_, reader = known.classes.labels[known.classes.order], known.featuriser
        for name in ("n_features_in_", "feature_names_in_"):
            self.__dict__.pop(name, None)
        if reader.width:
            self.n_features_in_ = reader.width
        if reader.names:
            self.feature_names_in_ = np.array(reader.names, object)
        return self

    def _following_parameters(self) -> Knowledge:
        """What is known, under the rates and weights that `set_params` may have changed since."""
        known, now, then = self._known, self.get_params(), self._parameters
        changed = [
            n for n in now | then if now.get(n) is not then.get(n) and now.get(n) != then.get(n)
        ]
        if changed:
            config, old = _configured(now), known.stepper.config
            for name in changed:
                if name not in ("epochs", "task_free") and not _may_change(old, config, name):
                    raise InputError(f"{name} has changed since the first examples: use fit")
            values = {name: config.settings[name] for name in changed if name != "epochs"}
            known.stepper = replace(known.stepper, config=old.with_settings(values))
            self._parameters = now
        return known

    def _features(self, X: Any) -> np.ndarray:
        if not self.__sklearn_is_fitted__():  # The check itself is slow, beside one row's step.
            check_is_fitted(self)
        return self._known.featuriser.read(X)[1]


def _configured(parameters: dict[str, Any]) -> Config:
    """Checks a classifier's parameters, and fills in those that it leaves open."""
    given = {name: value for name, value in parameters.items() if name != "encoder"}
    if not isinstance(name := given.pop("method"), str):
        raise InputError(f"method must be a name, such as 'ranpac', not {name!r:.60}")
    if (method := method_named(name)).family != "stream":
        raise InputError(f"{name} learns from episodes: choose a stream method, such as ranpac")
    offered = [*method.settings, "batch_size", "task_free", *_GENERAL * method.needs.optimizer]
    for setting, value in given.items():
        require(f"setting of a Classifier with {name}", setting, [*offered, *_READING, *_OWN])
        if setting in offered and np.ndim(value):
            raise InputError(f"{setting} takes one value, not {value!r:.60}")
    own: dict[str, Any] = _OWN | given
    rule_of(Natural).check("spare_categories", own["spare_categories"])  # type: ignore[union-attr]
    settings = {n: np.asarray(v).item() for n, v in given.items() if n in offered and v is not None}
    return resolve(name, sources=["X"], seeds=[own["random_state"] or 0], given=settings)


def _may_change(old: Config, new: Config, name: str) -> bool:
    """A float may, unless it sets a closed-form learner's features or turns a wrapper on or off."""
    if old.method != new.method or name in ("bias", "frequency") or name not in old.settings:
        return False
    values = old.settings[name], new.settings[name]
    is_float = any(isinstance(value, float) for value in values)
    return is_float and (name in method_named(old.method).settings or math.prod(values) > 0)


def _check_lengths(x: np.ndarray, labels: np.ndarray) -> None:
    if len(x) != len(labels):
        raise InputError(f"X has {len(x)} rows, and y has {len(labels)} labels: give one a row")
