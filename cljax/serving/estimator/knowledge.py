"""All that a fitted classifier knows, and how new examples enter it."""

import math
import warnings
from dataclasses import dataclass, replace

import numpy as np

from cljax.serving.estimator.class_table import ClassTable
from cljax.serving.estimator.featuriser import Featuriser
from cljax.serving.estimator.scaler import Scaler
from cljax.serving.estimator.stepper import Stepper

WARM_UP = 256
"""The rows from which a closed-form learner's units are set. Until then it holds them."""

_FEW_ROWS, _MANY_SOLVES = 10, 50


@dataclass(kw_only=True)
class Knowledge:
    """A gradient method follows the running scale of raw features. Sums need a fixed one.

    Attributes:
        waiting: The features and labels of the first rows, while that scale is still open.
        unsolved: The rows since the last solve.
        hasty_solves: How many solves came after only a few rows.
    """

    featuriser: Featuriser
    classes: ClassTable
    scaler: Scaler
    stepper: Stepper
    waiting: tuple[np.ndarray, np.ndarray] | None = None
    unsolved: int = 0
    hasty_solves: int = 0

    @property
    def sums(self) -> bool:
        return not self.stepper.config.needs.optimizer

    def learn(self, x: np.ndarray, y: np.ndarray, epochs: int) -> None:
        before = self.scaler
        if self.scaler.marks.any():
            self.scaler = self.scaler.added(x)
            if not self.sums or self.waiting:
                self.scaler = self.scaler.recentred()
            elif (self.scaler.outgrown() & ~before.outgrown()).any():
                warnings.warn(
                    f"feature {self.scaler.outgrown().argmax()} is far past the scale of the first "
                    "rows, which a closed-form method keeps: fit again, or use a gradient method",
                    stacklevel=4,
                )
        self.unsolved += len(y)
        if self.waiting:
            self.waiting = np.concatenate([self.waiting[0], x]), np.append(self.waiting[1], y)
            self.stepper = replace(self.stepper, classes=0, outputs=0, calls=0, state=None)
            if len(self.waiting[1]) >= WARM_UP:
                self.settle()
        else:
            self._train(x, y, epochs)

    def settle(self) -> None:
        """Fixes the scale, and lets go of the rows that waited for it."""
        self.catch_up()
        self.waiting = None

    def catch_up(self) -> None:
        if self.waiting and self.stepper.state is None:
            self._train(*self.waiting, epochs=1)

    def subtract(self, x: np.ndarray, y: np.ndarray) -> None:
        self.settle()
        self.stepper.subtract(self._scaled(x), y)

    def answers(self, x: np.ndarray) -> dict[str, np.ndarray]:
        self.catch_up()
        if self.stepper.needs_solving:
            self.hasty_solves += self.unsolved < _FEW_ROWS
            self.unsolved = 0
            if self.hasty_solves == _MANY_SOLVES:
                self.hasty_solves += 1
                warnings.warn(
                    f"{self.stepper.config.method} solves anew to predict after each partial_fit: "
                    "to alternate row by row, method='sgd' or 'er' is far faster",
                    stacklevel=4,
                )
        return self.stepper.answers(self._scaled(x), len(self.classes.labels))

    def _train(self, x: np.ndarray, y: np.ndarray, epochs: int) -> None:
        self.stepper.make_room(len(self.classes.labels))
        self.stepper.learn(self._scaled(x), y, epochs)

    def _scaled(self, x: np.ndarray) -> np.ndarray:
        if x.dtype.kind != "f":
            return x
        x, encoder = self.scaler.rows(x, bounded=not self.sums), self.featuriser.encoder
        # Features of unit length are too small for gradient descent, or beside other columns.
        if (
            encoder
            and encoder.record.get("normalize")
            and (not self.sums or x.shape[1] > encoder.size)
        ):
            x[:, : self.featuriser.encoded] *= math.sqrt(encoder.size)
        return x
