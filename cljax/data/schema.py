"""What a run's data are, decided once, so that later files are read in the same way."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, Protocol

import numpy as np

from cljax.checks import InputError
from cljax.data.readers.contents import Options, listed
from cljax.data.readers.images import FULL_WHITE

if TYPE_CHECKING:
    from cljax.data.unlabelled import Inputs

FORMAT = 1
DAY = 86_400
CYCLES = {"year": 365.2425, "week": 7, "day": 1}
"""The periods, in days, whose phases are among a date's features."""


class Encode(Protocol):
    """Maps texts or images to an array with a row for each. `modality` is "text" or "image"."""

    @property
    def modality(self) -> str: ...

    def __call__(self, inputs: Any, /) -> Any: ...


@dataclass(frozen=True, kw_only=True)
class Column:
    """A table's column, and how its cells become features.

    Attributes:
        categories: One feature each. A gap, or a category that is not here, sets none of them.
        origin: What is taken from a number, or a date's seconds, before it becomes a float32.
        fill: What stands in for a gap, less the origin. With None, a gap is an error.
        gaps: Whether a further feature says that the cell was a gap.
        unit: A sign, such as % or $, that the numbers carry.
        order: Whether the "day" or the "month" comes first in its dates.
        clock: Whether its dates have a time of day.
    """

    name: str
    kind: Literal["number", "category", "date", "text", "image"] = "number"
    categories: tuple[str, ...] = ()
    origin: float = 0.0
    fill: float | None = None
    gaps: bool = False
    unit: str = ""
    order: str = ""
    clock: bool = False

    @property
    def cycles(self) -> tuple[str, ...]:
        return tuple(CYCLES)[: 2 + self.clock] if self.kind == "date" else ()

    @property
    def features(self) -> dict[str, bool]:
        """Its features' names, and whether to standardise each. An encoder's are not listed."""
        if self.kind not in ("number", "date"):
            return {f"{self.name}={category}": False for category in self.categories}
        value = f"{self.name} - {self.origin:.17g}" if self.origin else self.name
        others = [f"{self.name} ({f} of {cycle})" for cycle in self.cycles for f in ("sin", "cos")]
        return {value: True} | dict.fromkeys(
            others + [f"{self.name} is missing"] * self.gaps, False
        )


@dataclass(frozen=True, kw_only=True)
class Schema:
    """What a run's data are. `cljax.data.read` and `cljax.data.survey` make one.

    Attributes:
        shape, dtype: Of one input, as a model gets it. Until inputs are encoded, `shape` is ().
        class_names: The name of each label. A regression has none.
        counts: How many examples each class has in the sources that were read last.
        columns: A table's features, in order. An encoder's come before all others.
        modality: "text" or "image", if the inputs need an encoder of that kind.
        encoder: That encoder's `record`, if it has one.
        sizes: The name of each data set that was read last, and the sizes of its three splits.
        notes: What was guessed or passed over in reading those.
        options: The user's choices, which later files are read with too.
        label, numbered: A table's label column, and whether its classes are whole numbers.
        header: All the first table's columns, which name those of a table with no header.
        decimals: The decimal mark that goes with each separator.
        origins: What is taken from each feature of an array before it becomes a float32.
        byte_factor: 255 or 1, if the first pixels were not bytes, but became so times that.
        counted: Whether pixels are counts, so that bytes among them are not divided by 255.
        white: The value that means white in 16-bit image files.
        stretched: Whether each image is stretched over the range of a byte.
    """

    shape: tuple[int, ...] = ()
    dtype: str = "float32"
    class_names: tuple[str, ...] = ()
    counts: tuple[int, ...] = ()
    columns: tuple[Column, ...] = ()
    modality: str = ""
    encoder: dict[str, Any] | None = field(default=None, hash=False, repr=False)
    sizes: tuple[tuple[str, int, int, int], ...] = ()
    notes: tuple[str, ...] = ()
    options: Options = field(default_factory=Options)
    label: str = ""
    numbered: bool = True
    header: tuple[str, ...] = ()
    decimals: tuple[tuple[str, str], ...] = ()
    origins: tuple[float, ...] = ()
    byte_factor: int = 0
    counted: bool = False
    white: int = FULL_WHITE
    stretched: bool = False

    @property
    def regression(self) -> bool:
        return self.options.regression

    @property
    def images(self) -> bool:
        """Whether a model gets images [H, W, C]."""
        return len(self.shape) == 3 and self.options.inputs in ("auto", "images")

    @property
    def feature_names(self) -> tuple[str, ...] | None:
        """Those of a table with no encoder, as `Dataset.columns` has them."""
        names = tuple(name for column in self.columns for name in column.features)
        return None if self.modality else names or None

    @property
    def shifts(self) -> dict[str, float]:
        """What was taken from each feature of a table with no encoder, by its plain name."""
        found: dict[str, float] = {}
        for column in () if self.modality else self.columns:
            found |= dict.fromkeys(dataclasses.replace(column, origin=0).features, 0.0)
            if column.origin:
                found[column.name] = column.origin / (DAY if column.kind == "date" else 1)
        return found

    @property
    def standardised(self) -> np.ndarray:
        """Which entries of an input to standardise, as booleans of its shape.

        Those are numbers and dates, and not bytes, ids, indicators or an encoder's features.
        """
        marks = np.full(self.shape, self.dtype == "float32" and not self.modality)
        own = [mark for column in self.columns for mark in column.features.values()]
        if own and self.shape and self.dtype == "float32":
            marks[-len(own) :] = own
        return marks

    def batches(
        self, inputs: Any, *, encode: Encode | None = None, batch_size: int = 256
    ) -> Iterator["Inputs"]:
        """Reads inputs that need no labels, a batch at a time, as the training data were read.

        `inputs` are paths of images, folders, zip files, tables or arrays; or a DataFrame, an
        array, or a list of texts, images or records; or one example alone. What cannot be read
        is left out, and named in a batch's `errors`. No input's values depend on another's.
        """
        from cljax.data.unlabelled import batches  # That module builds on this one.

        return batches(self, inputs, encode, batch_size)

    def inputs(self, inputs: Any, *, encode: Encode | None = None) -> np.ndarray:
        """All that `batches` gives, as one array [N, ...]. The first error is raised."""
        parts = []
        for batch in self.batches(inputs, encode=encode):
            for _, message in batch.errors:
                raise InputError(message)
            parts.append(batch.x)
        return np.concatenate(parts)

    def describe(self) -> str:
        """A few lines: the data sets, the label and its classes, the features, and every guess."""

        def sized(name: str, *sizes: int) -> str:
            parts = zip(sizes, ("train", "val", "test"), strict=True)
            return f"{name} ({', '.join(f'{size:,} {split}' for size, split in parts if size)})"

        label = f"column {self.label!r}, " if self.label else ""
        if self.regression:
            label += "a quantity"
        else:
            counts = self.counts or (0,) * len(self.class_names)
            each = [
                f"{n} ({c:,})" if c else n for n, c in zip(self.class_names, counts, strict=True)
            ]
            label += f"{len(each):,} classes: {listed(each, 10 if len(each) <= 10 else 4)}"
            if len(each) > 10 and any(counts):
                label += f", with {min(filter(None, counts)):,} to {max(counts):,} examples each"
        lines = [("data", listed([sized(*each) for each in self.sizes]))] if self.sizes else []
        lines += [("label", label), ("inputs", self._inputs_described())]
        lines += [("note", note) for note in self.notes[:12]]
        lines += [("note", f"and {len(self.notes) - 12} more")] * (len(self.notes) > 12)
        text = "\n".join(f"{key + ':':<8}{value}" for key, value in lines)
        return text.encode(errors="backslashreplace").decode()  # A file's name may not be UTF-8.

    def _inputs_described(self) -> str:
        size = "x".join(map(str, self.shape))
        if not self.columns:
            if self.modality:
                return "images, for the encoder"
            kind = "images" if self.images else "ids" if self.dtype == "int32" else "arrays"
            return f"{kind} of {size} {self.dtype}"
        groups: dict[str, list[str]] = {}
        for column in self.columns:
            details = [f"{len(column.categories)} values"] * bool(column.categories)
            details += [f"{column.order} first"] * bool(column.order) + ["with gaps"] * column.gaps
            details += [f"less {column.origin:.17g}"] * (
                column.kind == "number" and bool(column.origin)
            )
            shown = f"{column.name} ({', '.join(details)})" if details else column.name
            groups.setdefault(column.kind, []).append(shown)
        plurals = {"category": "categories", "text": "text"}
        return "; ".join(
            f"{plurals.get(k, k + 's')} {listed(names)}" for k, names in groups.items()
        )

    def to_json(self) -> dict[str, Any]:
        """Plain values, for `json.dump`, with the format's number."""
        return {"format": FORMAT, **_thawed(dataclasses.asdict(self))}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Schema":
        if (number := stored.get("format")) != FORMAT:
            raise InputError(f"the schema has format {number}: upgrade cljax to open it")
        try:
            values = {name: _frozen(value) for name, value in stored.items() if name != "format"}
            values["options"] = Options().changed(**values["options"])
            values["columns"] = tuple(Column(**column) for column in values["columns"])
            values["encoder"] = stored.get("encoder")
            return cls(**values)
        except (KeyError, TypeError) as error:
            raise InputError(f"the stored schema is damaged ({error}): restore it") from error

    @classmethod
    def from_problem(cls, problem: Mapping[str, Any], **options: Any) -> "Schema":
        """The schema of a run of format 1, from the "problem" in its results and its options."""
        shape, names = tuple(problem["shape"]), problem["columns"] or ()
        means: Sequence[float] = (problem["input_scaling"] or [()])[0]
        fills = dict(zip(names, means, strict=False))
        return cls(
            shape=shape,
            dtype=problem["dtype"],
            class_names=tuple(problem["class_names"]),
            columns=tuple(Column(name=name, fill=fills.get(name)) for name in names),
            options=Options().changed(**options | {"regression": problem["regression"]}),
            counted=len(shape) == 3 and max(means, default=0) > 8,
            stretched=problem["stretched"],
        )


def _frozen(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _frozen(each) for key, each in value.items()}
    return tuple(map(_frozen, value)) if isinstance(value, list | tuple) else value


def _thawed(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _thawed(each) for key, each in value.items()}
    return list(map(_thawed, value)) if isinstance(value, list | tuple) else value
