"""The `Schema`: all that a model knows of its data, and how later data add to that."""

import dataclasses
import functools
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from cljax.checks import InputError
from cljax.data import arrays, labelling
from cljax.data.labelling import Labelling
from cljax.data.readers import label_forms, objects, paths
from cljax.data.readers.contents import Contents, Options
from cljax.data.schema import classes, inputs, unlabelled
from cljax.data.schema.description import described
from cljax.data.schema.form import Column, Encode, Form
from cljax.data.schema.units import UNBOUNDED, Units, typical
from cljax.data.schema.unlabelled import Inputs
from cljax.data.splits import SPLITS, TRAIN
from cljax.io import migrations
from cljax.io.formats import FORMATS, check_format


@dataclass(frozen=True, kw_only=True)
class Schema(Form):
    """The columns, categories, classes and units of a model's data. It never changes.

    `fit` makes one from the first data, `extend` gives one that also covers later data, and
    `transform` reads inputs by one. `cljax.data.read` does the same for whole data sets.

    Attributes:
        class_names: The name of each class, in the order of their arrival. A regression has none.
        labels: What a program called each class, or None if only files have named it.
        label_matrix: Whether a program gave several labels an example as an indicator matrix.
        units, target_units: How inputs, and a regression's targets, are scaled for a learner.
        running: Whether the first data were a stream in time. A learner then scales numbers by
            the rows so far, in place of those units.
        counts: How many examples each class has in the sources that were read last.
        sizes: The name of each data set that was read last, and the sizes of its three splits.
        notes: What was guessed or passed over in reading those.

    Examples:
        >>> schema = Schema.fit([{"mass": 10.0}, {"mass": 14.0}], ["tit", "tit"])
        >>> schema = schema.extend([{"mass": 16.0, "nest": "barn"}], ["owl"])
        >>> schema.class_names, schema.feature_names
        (('tit', 'owl'), ('mass', 'nest=barn'))
        >>> schema.transform([{"mass": 14.0}, {"mass": 1e9, "nest": "barn"}]).tolist()
        [[1.0, 0.0], [2.0, 1.0]]
    """

    class_names: tuple[str, ...] = ()
    labels: tuple[Any, ...] = ()
    label_matrix: bool = False
    units: Units = field(default_factory=Units, hash=False, repr=False)
    target_units: Units = field(default_factory=Units, hash=False, repr=False)
    running: bool = False
    counts: tuple[int, ...] = ()
    sizes: tuple[tuple[str, int, int, int], ...] = ()
    notes: tuple[str, ...] = ()

    @classmethod
    def fit(
        cls, x: Any, y: Any = None, *, encode: Encode | None = None, **options: Any
    ) -> "Schema":
        """The schema of some first training data. `cljax.data.read` describes the options."""
        return cls(options=Options().changed(**options)).extend(x, y, encode=encode)

    def extend(self, x: Any, y: Any = None, *, encode: Encode | None = None) -> "Schema":
        """A schema that also has the classes, categories and columns of further training data.

        Args:
            x: Inputs, in any form that `batches` takes. With no `y`, a file, a folder or a table
                that holds its own labels.
        """
        if y is not None:
            return self.with_labels(y).with_inputs(x, encode)[0]
        whole = replace(self, options=replace(self.options, test_share=0))
        found = paths.opened(x, whole.options, self.known_columns)
        schema, by_source, labellings = whole.with_sources(found, encode)
        domains = [domain for each in by_source for domain in each]
        schema = schema.with_examples(domains, labellings, encode)[0]
        return replace(schema, options=replace(self.options, several_labels=schema.several))

    def transform(self, x: Any, *, encode: Encode | None = None) -> np.ndarray:
        """Inputs [N, ...] in this schema's units. No row's values depend on another's."""
        found = self.inputs(x, encode=encode)
        return self.units.scaling()(found) if len(self.units) else found

    def batches(
        self, inputs: Any, *, encode: Encode | None = None, batch_size: int = 256
    ) -> Iterator[Inputs]:
        """Reads inputs that need no labels, a batch at a time, as a `Dataset` would hold them.

        `inputs` are paths of images, folders, zip files, tables or arrays; or a DataFrame, an
        array, or a list of texts, images or records; or one example alone. What cannot be read
        is left out, and named in a batch's `errors`.
        """
        for batch in unlabelled.batches(self, inputs, encode, batch_size):
            yield replace(batch, x=self.filled(batch.x))

    def inputs(self, inputs: Any, *, encode: Encode | None = None) -> np.ndarray:
        """All that `batches` gives, as one array [N, ...]. The first error is raised."""
        return unlabelled.joined(self.batches(inputs, encode=encode)).whole()

    @property
    def known_columns(self) -> list[str]:
        """The names that the user or an earlier table gave to columns."""
        return [*self.options.names, *self.header, *self.column_names]

    @functools.cached_property
    def class_labels(self) -> list[Any]:
        """A label for each class, as a program gave it or would give it."""
        return classes.completed(self.class_names, self.labels, self.numbered)

    @functools.cached_property
    def sorted_labels(self) -> tuple[np.ndarray, np.ndarray]:
        """Those labels, sorted if they can be, and the number of each one's class."""
        numbers = classes.sorting(self.class_labels)
        if self.label_matrix:  # Its columns keep their order.
            numbers = np.arange(len(numbers))
        return classes.as_array(self.class_labels)[numbers], numbers

    def numbers_of(self, y: Any, *, unknown: int | None = None) -> np.ndarray:
        """The class of each label [N], indicators of several [N, C], or targets [N, T].

        Args:
            unknown: What stands for a single label that no class has. By default it is an error.
        """
        if self.regression:
            return arrays.inputs_from("y", np.asarray(y, float), images=False)
        if several := self._sets_in(y):
            rows = [list(map(self.number_of, row)) for row in several.rows]
            return arrays.indicators(rows, len(self.class_names))
        return np.array([self.number_of(each, unknown) for each in classes.as_array(y)], np.int32)

    def number_of(self, label: Any, unknown: int | None = None) -> int:
        number = self._numbers.get(label, unknown) if isinstance(label, Hashable) else None
        if number is None:
            raise InputError(f"no example has had the label {classes.plain(label)!r}")
        return number

    def with_labels(self, y: Any, *, declared: bool = False) -> "Schema":
        """The schema with any new classes among the labels `y`, which may be of any type.

        The first ones decide whether an example may have several.

        Args:
            declared: Whether `y` lists classes, so that even a fraction is one.
        """
        if self.regression:
            return self.with_targets(self.numbers_of(y))
        schema = self
        if not declared and (several := self._sets_in(y)):
            y = np.fromiter(several.labels, object, len(several.labels))
            if not self.several:
                options = replace(self.options, several_labels=True)
                schema = replace(self, options=options, label_matrix=several.is_matrix)
        try:
            rows = {label: row for row, label in enumerate(classes.as_array(y))}
        except TypeError as error:
            raise InputError(f"y has an {error}: give one hashable label a row") from error
        new = [label for label in rows if label not in self._numbers]
        if not new:
            return schema
        for label in new:
            classes.check(label, rows[label], declared=declared)
        if not schema.label_matrix:
            new = [new[place] for place in classes.sorting(new)]
        names, given = classes.with_new(self.class_names, self.labels, new)
        numbered = self.numbered and not any(isinstance(label, str) for label in new)
        numbered = numbered and all(name.removeprefix("-").isdecimal() for name in names)
        return replace(schema, class_names=names, labels=given, numbered=numbered)

    def keyed_inputs(self, x: Any, encode: Encode | None) -> tuple[np.ndarray, np.ndarray | None]:
        """What `with_inputs` gives, for a schema that does not change."""
        sources = unlabelled.contents_of(self, x)
        parts = [inputs.of_source(self, source, encode) for source in sources]
        return arrays.concatenated("X", parts), inputs.keys_of(sources, self)

    def with_inputs(
        self, x: Any, encode: Encode | None
    ) -> tuple["Schema", np.ndarray, np.ndarray | None]:
        """The schema with all that some training inputs bring, and those inputs as it reads them.

        A gap is still NaN there, until it is `filled`. Last come the keys of an encoder's inputs.
        """
        if self.shape:
            sources = unlabelled.contents_of(self, x)
        else:
            sources = [objects.of_inputs(x, "X", getattr(encode, "modality", ""))]
        trains = [np.ones(len(source), bool) for source in sources]
        schema = inputs.surveyed(self._begun(), sources, trains, encode)
        schema, parts = inputs.encoded(schema, sources, encode)
        found = arrays.concatenated("X", parts)
        if (notes := _notes_of(sources)) != schema.notes:
            schema = replace(schema, notes=notes)
        return schema.with_units(found), found, inputs.keys_of(sources, schema)

    def with_sources(
        self, sources: Sequence[Contents], encode: Encode | None, resuming: "Schema | None" = None
    ) -> tuple["Schema", list[list[Contents]], list[Labelling]]:
        """The schema with all that labelled sources bring, short of what needs an encoder.

        Args:
            resuming: What an earlier call made of these same sources, which is not guessed again.

        Returns:
            That schema, each source's domains, and each domain's labels and split.
        """
        schema = self._begun()._following(sources)
        by_source = [[source] for source in sources]
        if any(source.frames for source in sources):
            from cljax.data.schema import tabular  # Arrow is slow to import.

            schema, by_source = tabular.with_labels(schema, sources, resuming)
        elif schema.options.time_column or (schema.options.domain_column and not self.shape):
            raise InputError(
                f"{sources[0].where} is not a table, so it has no column of time or domain"
            )
        domains = [domain for each in by_source for domain in each]
        schema, labellings = schema._with_classes(domains)
        trains = [each.split == TRAIN for each in labellings]
        settled = bool(resuming and resuming.columns)
        schema = inputs.surveyed(schema, domains, trains, encode, settled=settled)
        notes = _notes_of(domains, resuming.notes if resuming else ())
        sizes: Any = tuple(
            (each.name, *np.bincount(each.split, minlength=len(SPLITS)).tolist())
            for each in labellings
        )
        return replace(schema, notes=notes, sizes=sizes), by_source, labellings

    def with_examples(
        self, domains: Sequence[Contents], labellings: Sequence[Labelling], encode: Encode | None
    ) -> tuple["Schema", list[np.ndarray]]:
        """What follows `with_sources`: each domain's inputs, and a schema with their units."""
        schema, parts = inputs.encoded(self, domains, encode)
        for x, own in zip(parts, labellings, strict=True):
            train = own.split == TRAIN
            schema = schema.with_units(x, train)
            if own.targets is not None:
                schema = schema.with_targets(own.targets[train])
        return schema, parts

    def with_units(self, x: np.ndarray, train: np.ndarray | None = None) -> "Schema":
        """The schema with units that suit the training rows among some inputs [N, ...]."""
        if self.dtype != "float32":
            return self
        units = self._units_for_new_features()
        if self.options.standardize and (train is None or train.any()):
            rows = x if train is None or train.all() else x[train]
            units = units.with_rows(rows.reshape(-1, len(units)), self.quantities[: len(units)])
        return self if units is self.units else replace(self, units=units)

    def with_targets(self, targets: np.ndarray) -> "Schema":
        """The schema with units for a regression's targets [N, T], if it has none yet."""
        if len(self.target_units):
            return self
        width = targets.shape[1]
        units = Units().with_features(np.zeros(width), 1, UNBOUNDED, -UNBOUNDED)
        if self.options.standardize:
            units = units.with_rows(targets, np.ones(width, bool))
        unbounded = Units().with_features(units.centre, units.scale, -UNBOUNDED, UNBOUNDED)
        return replace(self, target_units=unbounded)

    def refitted(self, x: np.ndarray) -> "Schema":
        """The schema with its units and fills decided afresh, by the inputs `x` with their gaps."""
        columns = []
        for column in self.columns:
            if column.is_quantity:
                values = x[:, self.encoded_width + column.places[0]].astype(np.float64)
                fill = typical(values[~np.isnan(values)]) * column.per_unit
                column = replace(column, fill=fill)
            columns.append(column)
        return replace(self, columns=tuple(columns), units=Units()).with_units(x)

    def filled(self, x: np.ndarray) -> np.ndarray:
        """Inputs with no NaN. A gap takes its column's fill, or else its feature's centre."""
        if x.ndim != 2 or x.dtype != np.float32 or not (gaps := np.isnan(x)).any():
            return x
        fills = self.units.centre.copy() if len(self.units) else np.zeros(x.shape[1], np.float32)
        if self.table_width:
            fills[-self.table_width :] = self.absent
        return np.where(gaps, fills, x)

    def widened(self, x: np.ndarray) -> np.ndarray:
        """Inputs that an earlier schema gave, with gaps for the features that came since."""
        if not (added := self.shape[-1] - x.shape[-1]):
            return x
        gaps = np.where(self.quantities[-added:], np.float32("nan"), np.float32(0))
        return np.hstack([x, np.broadcast_to(gaps, (len(x), added))])

    def describe(self) -> str:
        """A few lines: the data sets, the label and its classes, the features, and every guess."""
        return described(self, self.class_names, self.counts, self.sizes, self.notes)

    def to_json(self) -> dict[str, Any]:
        """Plain values, for `json.dump`, with the format's number."""
        plain = _as_lists(dataclasses.asdict(replace(self, labels=())))
        plain["labels"] = list(map(classes.to_json, self.labels))
        plain["units"] = self.units.to_json()
        plain["target_units"] = self.target_units.to_json()
        return {"format": FORMATS["schema"], **plain}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Schema":
        check_format("schema", stored.get("format"), "the schema")
        try:
            stored = migrations.schema(stored)
            values = {name: _as_tuples(stored[name]) for name in stored if name != "format"}
            values["options"] = Options().changed(**values["options"])
            values["columns"] = tuple(Column(**column) for column in values["columns"])
            values["encoder"] = stored.get("encoder")
            values["labels"] = tuple(map(classes.from_json, stored.get("labels", ())))
            if values["labels"] and not values["class_names"]:
                values["class_names"] = tuple(map(arrays.label_name, values["labels"]))
            for name in values.keys() & {"units", "target_units"}:
                values[name] = Units.from_json(stored[name])
            return cls(**values)
        except (KeyError, TypeError) as error:
            raise InputError(f"the stored schema is damaged ({error}): restore it") from error

    @functools.cached_property
    def _numbers(self) -> dict[Any, int]:
        return {label: number for number, label in enumerate(self.class_labels)}

    def _sets_in(self, y: Any) -> label_forms.LabelSets | None:
        known = self.sorted_labels[0].tolist() if self.several else None
        several = label_forms.sets_in(y, known=known, lists=self.several and not self.label_matrix)
        if several and self.shape and not self.several:
            raise _one_label("y")
        return several

    def _units_for_new_features(self) -> Units:
        """The units, with features added up to the inputs' width. An image's pixels share one."""
        units = self.units
        width = (len(units) or 1) if self.images else self.shape[-1]
        if len(units) == width:
            return units
        if not len(units) and self.encoded_width and not self.quantities[0]:
            # Features of unit length are too small for gradient descent, or beside a column.
            scale = 1 / math.sqrt(self.encoder["size"]) if self.encoder else 1
            units = units.with_features(np.zeros(self.encoded_width), scale, -UNBOUNDED, UNBOUNDED)
        added = width - len(units)
        if not self.options.standardize:
            return units.with_features(np.zeros(added), 1, -UNBOUNDED, UNBOUNDED)
        if not len(self.units):
            return units.with_features(np.zeros(added), 1, UNBOUNDED, -UNBOUNDED)
        absent = self.absent[-added:]  # Earlier rows must still give 0.
        return units.with_features(absent, 1, absent, absent)

    def _begun(self) -> "Schema":
        if self.shape:
            return self
        return replace(self, running=self.options.ordered and self.options.standardize)

    def _following(self, sources: Sequence[Contents]) -> "Schema":
        """A schema that follows sources which say themselves that they hold ids or quantities."""
        options = self.options
        for source in sources:
            if source.quantities and self.shape and not options.regression:
                raise InputError(f"only one of the model and {source.where} is a regression")
            options = replace(options, regression=options.regression or source.quantities)
            if source.ids and not self.shape and options.inputs == "auto":
                options = replace(options, inputs="ids")
        return replace(self, options=options)

    def _with_classes(self, domains: Sequence[Contents]) -> tuple["Schema", list[Labelling]]:
        """Each domain's labels and split, in one numbering of the classes."""
        options = self.options
        for source in domains if not (options.regression or self.several) else ():
            if source.has_several_labels and self.shape:
                raise _one_label(source.where)
            if source.has_several_labels:
                options = replace(options, several_labels=True)
        found: list[Labelling] = []
        for source in domains:
            own = labelling.of_source(source, options)
            is_taken = any(source.name == other.name for other in found)
            name = f"{source.name} ({len(found) + 1})" if is_taken else source.name
            found.append(replace(own, name=name))
        if not options.regression and options.split_by != "class":  # Episodes match no names.
            spellings: dict[str, Sequence[str]] = {"the earlier data": self.class_names}
            for source, own in zip(domains, found, strict=True):
                spellings |= labelling.classes_by_split(source.where, own)
            arrays.refuse_alike(spellings)
        names = found[0].class_names
        if any(own.class_names != names for own in found):
            names = arrays.in_order(name for own in found for name in own.class_names)
        names = tuple(dict.fromkeys((*self.class_names, *names)))
        arrays.check_classes(domains[-1].where, len(names))
        found = [labelling.renumbered(own, names) for own in found]
        if options.regression:
            return self, found
        counts = np.sum([labelling.counts_of(own) for own in found], axis=0).tolist()
        return replace(self, class_names=names, counts=tuple(counts), options=options), found


def _one_label(where: str) -> InputError:
    return InputError(
        f"{where} has several labels an example, and the model has learnt one: give single "
        "labels, or start a new model from lists"
    )


def _notes_of(sources: Sequence[Contents], earlier: Sequence[str] = ()) -> tuple[str, ...]:
    notes = [*earlier, *(note for source in sources for note in source.notes)]
    notes += [note for source in sources for frame in source.frames for note in frame.notes]
    return tuple(dict.fromkeys(notes))


def _as_tuples(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _as_tuples(each) for key, each in value.items()}
    return tuple(map(_as_tuples, value)) if isinstance(value, list | tuple) else value


def _as_lists(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _as_lists(each) for key, each in value.items()}
    return list(map(_as_lists, value)) if isinstance(value, list | tuple) else value
