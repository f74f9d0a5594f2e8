"""`Classifier`: scikit-learn's face of a `Trained`, and the only part of a model that changes."""

import os
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.exceptions import NotFittedError

from cljax.checks import InputError, Seed, rule_of, warn
from cljax.methods.registry import method_named
from cljax.model import encoding, loading
from cljax.model.answering import Answer, chosen
from cljax.model.arguments import (
    count_of,
    examples_from,
    in_own_words,
    inputs_from,
    labels_from,
    modality_of,
    settings_from,
    unlike_the_defaults,
)
from cljax.model.corrections import NothingLeft
from cljax.model.spec import Spec, check_trusted
from cljax.model.trained import Trained


class Classifier(ClassifierMixin, BaseEstimator):
    """A classifier that keeps learning: any of cljax's stream methods, as scikit-learn's estimator.

    Inputs are arrays, DataFrames, lists of records, lists of texts, or lists of images or of their
    paths. Labels may be of any type. New labels, categories and columns may come at any time, and
    any field may be absent. With `ranpac` or `acil`, `y` may also be lists of labels or an
    indicator matrix. A call that fails changes nothing, and threads may share a classifier.

    Args:
        method: A stream method's name, or your own as "package.module:factory".
        encoder: For texts and images: a pretrained encoder's name or folder, an `Encoder`, or a
            function from a list of inputs to their features.
        settings: `random_state`, and the method's flags with `_` for `-`: its own, such as `ridge`
            or `memory_size`; for a gradient method, the network's and the optimiser's, such as
            `width`, `learning_rate` and `epochs`; and how inputs are read, such as `image_size`,
            `text_column`, `category_columns`, `ignore_columns` and `standardize`.

    Examples:
        >>> birds = Classifier("slda").partial_fit([[1.0], [2.0], [9.0]], ["tit", "tit", "owl"])
        >>> birds.partial_fit([[30.0]], ["swan"]).predict([[0.0], [28.0]]).tolist()
        ['tit', 'swan']
    """

    _model: Trained
    _parameters: dict[str, Any]

    def __init__(self, method: str = "ranpac", encoder: Any = None, **settings: Any) -> None:
        self.method, self.encoder, self._settings = method, encoder, settings
        self._lock = threading.Lock()

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """The method, the encoder, and the settings that were given."""
        return {"method": self.method, "encoder": self.encoder, **self._settings}

    def set_params(self, **params: Any) -> Self:
        """Sets any of the constructor's arguments. The next `fit` or `partial_fit` checks them."""
        for name in {"method", "encoder"} & params.keys():
            setattr(self, name, params.pop(name))
        self._settings = self._settings | params
        return self

    @property
    def model_(self) -> Trained:
        """The model as it is now. Later calls replace it, and do not change it."""
        if not self.__sklearn_is_fitted__():
            raise NotFittedError("this Classifier is not fitted yet: call fit or partial_fit")
        return self._model

    @property
    def classes_(self) -> np.ndarray:
        """The labels so far, sorted if they can be. `predict_proba` follows this order."""
        return self.model_.schema.sorted_labels[0]

    @property
    def feature_names_in_(self) -> np.ndarray:
        """The columns so far, if the inputs are a table."""
        schema = self.model_.schema
        if not schema.header:
            raise AttributeError("the inputs had no names")
        names = dict.fromkeys([*schema.header, *schema.column_names])
        return np.array([name for name in names if name != schema.label], object)

    @property
    def n_features_in_(self) -> int:
        """How many columns a table or an array of numbers has."""
        schema = self.model_.schema
        if schema.header:
            return len(self.feature_names_in_)
        if schema.modality or len(schema.shape) > 1:
            raise AttributeError("the inputs are not rows of numbers")
        return schema.shape[0]

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Starts afresh. By default, a gradient method takes enough passes for 300 steps.

        Args:
            sample_weight: How many examples each counts as. A gradient method needs whole numbers.
        """
        with self._lock, in_own_words():
            X, y, weights = examples_from(X, y, sample_weight)
            self._keep(self._first(X, y, sample_weight=weights, whole=True))
        return self

    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """Learns from one row or many, in one pass unless `epochs` is set.

        To a method that needs boundaries, each call is a stage.

        Args:
            classes: Labels to have a column for already. It is never needed.
            sample_weight: As `fit` takes it. A large one makes a correction stick.
        """
        with self._lock, in_own_words():
            model = self._under_parameters() if self.__sklearn_is_fitted__() else None
            X, y, weights = examples_from(X, y, sample_weight, model)
            learn: Callable[..., Trained] = model.learn if model else self._first
            self._keep(learn(X, y, classes=classes, sample_weight=weights))
        return self

    def subtract(self, X: Any, y: Any) -> Self:
        """Erases examples from a closed-form method, given with the labels that they had.

        A class, a category or a column that only they had goes too. An example that was never
        learnt is refused. Once the last example has gone, the classifier is no longer fitted.
        """
        return self._change(
            lambda model: model.subtract(inputs_from(X, model), labels_from(y, model))
        )

    def rename_class(self, old: Any, new: Any) -> Self:
        """Gives a class another label, with any method."""
        return self._change(lambda model: model.rename_class(old, new))

    def merge_classes(self, names: Sequence[Any], into: Any) -> Self:
        """Makes one class of several, as if their examples had all had the label `into`.

        That may be one of them, another class, or a new label. It needs a closed-form method.
        """
        return self._change(lambda model: model.merge_classes(names, into=into))

    def drop_class(self, name: Any) -> Self:
        """Retires a class of a closed-form method. To erase its examples too, `subtract` them."""
        return self._change(lambda model: model.drop_class(name))

    def predict_proba(self, X: Any) -> np.ndarray:
        """Each class's probability [N, classes], as float32, in the order of `classes_`."""
        return _probabilities(self.model_, X)

    def predict(self, X: Any) -> np.ndarray:
        """The likeliest label of each input [N], or several in the form in which they came."""
        model = self.model_
        schema, probabilities = model.schema, _probabilities(model, X)
        if schema.label_matrix:
            return (probabilities > 0.5).astype(int)
        return chosen(schema.sorted_labels[0], probabilities, schema.several)

    def predict_set(self, X: Any, coverage: float = 0.95) -> list[list[Any]]:
        """For each input, the likeliest labels, in order, such that about `coverage` of the lists
        hold the true one. It needs a closed-form method, and withholds no example.
        """
        model = self.model_
        with in_own_words():
            cut, in_order = model.probability_cut(coverage), model.schema.sorted_labels[0]
        return [
            in_order[np.argsort(-row, kind="stable")[: max(np.sum(row >= cut), 1)]].tolist()
            for row in _probabilities(model, X)
        ]

    def is_novel(self, X: Any) -> np.ndarray:
        """Whether each input is unlike every known class [N], as about 5% of known ones seem.

        It needs a closed-form method, and withholds no example.
        """
        model = self.model_
        if (threshold := model.novelty_threshold()) is None:
            raise InputError(
                "is_novel needs a closed-form method, such as ranpac, and two examples of some "
                "class: until then, choose a threshold for novelty yourself"
            )
        return np.asarray(_answer(model, X).novelty) > threshold

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The accuracy. With several labels, an example is right only if all of them are."""
        model = self.model_
        if not model.schema.several:
            return super().score(X, y, sample_weight)
        true = model.schema.with_labels(y).numbers_of(y)
        claimed = np.asarray(_answer(model, X).probabilities) > 0.5
        right = (true[:, : claimed.shape[1]] == claimed).all(1) & (true.sum(1) == claimed.sum(1))
        return float(np.average(right, weights=sample_weight))

    def novelty(self, X: Any) -> np.ndarray:
        """How unlike every known class each input is [N], as `Answer.novelty` has it."""
        return np.asarray(_answer(self.model_, X).novelty)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one file, with no pickle. Of an encoder, it holds the name and the hash."""
        with self._lock, in_own_words():
            model, parameters = self._under_parameters(), dict(self._settings)
        if "random_state" in parameters:
            parameters["random_state"] = model.seed
        plain = {name: np.asarray(value).tolist() for name, value in parameters.items()}
        model.save(path, beside={"parameters": plain})

    @classmethod
    def load(
        cls, path: str | os.PathLike[str], *, encoder: Any = None, allow_import: bool = False
    ) -> Self:
        """A saved file or a finished run's folder, ready to predict and to go on learning.

        Args:
            encoder: The function that it was fitted with, or the folder that its encoder is in now.
            allow_import: Import your own code that it names. Allow it only for a file you trust.
        """
        with in_own_words():
            model, header = loading.load(path, allow_import=allow_import, encoder=encoder)
            if model.spec.family != "stream" or model.schema.regression:
                raise InputError(f"{path} is not a classifier of single inputs: use cljax.load_run")
            parameters = header.get("parameters")
            parameters = unlike_the_defaults(model) if parameters is None else parameters
            check_trusted(path, model.spec.method, parameters, allow_import)
            record = model.schema.encoder
            found = model.encoder or (record and encoding.encoder_of(record))
        loaded = cls(model.spec.method, found or None, **parameters)
        loaded._model, loaded._parameters = replace(model, tested=None), loaded.get_params()
        return loaded

    def __sklearn_is_fitted__(self) -> bool:
        return "_model" in vars(self)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = True
        return tags

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_lock"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"_lock": threading.Lock()})

    def _change(self, function: Callable[[Trained], Trained]) -> Self:
        with self._lock, in_own_words():
            try:
                self._keep(function(self._under_parameters()))
            except NothingLeft:
                del self._model
        return self

    def _first(self, X: Any, y: Any, *, whole: bool = False, **options: Any) -> Trained:
        given, encoder = settings_from(self.method, self._settings), self.encoder
        if isinstance(encoder, str | os.PathLike):
            given["encoder"], encoder = os.fspath(encoder), None
        elif callable(encoder):
            encoder = encoding.wrapped(encoder, modality_of(X), given.get("image_size", 0))
            given["encoder"] = encoder.name
            if "sha256" not in encoder.record and method_named(self.method).needs.optimizer:
                given.setdefault("lora_rank", 0)
        elif encoder is not None:
            raise InputError(f"encoder is {encoder!r:.60}: give a name, a folder or a function")
        entry = method_named(self.method)
        if count_of(y) == 1 and not whole and entry.needs.optimizer and entry.feed == "stage":
            given["order"] = "given"  # Rows that come one at a time are a stream in time.
            if "learning_rate" in given:
                given.setdefault("optimizer", Spec.of(self.method, {}).general("optimizer"))
        options |= {"seed": self._seed(), "encoder": encoder, "whole": whole}
        return Trained.first(Spec.of(self.method, given), X, y, **options)

    def _seed(self) -> int:
        given = self._settings.get("random_state") or 0
        if isinstance(given, np.random.RandomState):
            return int(given.randint(2**31))
        rule_of(Seed).check("random_state", given)  # type: ignore[union-attr]
        return int(given)

    def _under_parameters(self) -> Trained:
        """The model, under the rates and weights that `set_params` may have changed since."""
        model, now, then = self.model_, self.get_params(), self._parameters
        changed = {n for n in now if now[n] is not then.get(n) and np.any(now[n] != then.get(n))}
        if not changed:
            return model
        if fixed := sorted(changed & {"method", "encoder"}):
            raise InputError(f"{fixed[0]} has changed since the first examples: use fit")
        given = settings_from(self.method, {name: now[name] for name in changed})
        fresh = Spec.of(self.method, settings_from(self.method, self._settings)).settings
        given |= {name: fresh[name] for name in changed & fresh.keys() if now[name] is None}
        spec = model.spec.with_settings({n: v for n, v in given.items() if v is not None})
        fitted = {*spec.fitted, *(name for name in given if given[name] is None)}
        fitted -= {name for name in given if given[name] is not None}
        model = model.with_spec(replace(spec, fitted=sorted(fitted)))
        return replace(model, seed=self._seed()) if "random_state" in changed else model

    def _keep(self, model: Trained) -> None:
        earlier = self._model.schema.passed_over if self.__sklearn_is_fitted__() else ()
        for name in model.schema.passed_over:
            if name not in earlier:
                warn(
                    f"column {name!r} differs in nearly every row, so it is left out: name it in "
                    "ignore_columns, category_columns or text_column"
                )
        self._parameters, self._model = self.get_params(), model


def _answer(model: Trained, X: Any) -> Answer:
    with in_own_words():
        return model.predict(inputs_from(X, model))


def _probabilities(model: Trained, X: Any) -> np.ndarray:
    with in_own_words():
        return model.probabilities(inputs_from(X, model))[:, model.schema.sorted_labels[1]]
