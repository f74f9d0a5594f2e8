"""Reads tables by a form: first their labels and domains, then their features."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from cljax.checks import InputError, listed
from cljax.data import arrays
from cljax.data.readers import cells, images
from cljax.data.readers.contents import LABEL_NAMES, Contents, Options
from cljax.data.readers.frames import Frame
from cljax.data.schema import columns, label_sets, roles
from cljax.data.schema.form import Form

F = TypeVar("F", bound=Form)


def with_labels(
    form: F, sources: Sequence[Contents], resuming: Form | None
) -> tuple[F, list[list[Contents]]]:
    """Each source's domains, with their labels. A first table decides which column holds them.

    Args:
        resuming: What was made of these same sources before. A label is then never asked for.
    """
    if resuming and resuming.columns:
        kept = ("label", "header", "columns", "table_width", "passed_over")
        form = replace(form, **{name: getattr(resuming, name) for name in kept})
        form = replace(form, shape=resuming.shape if form.shape else ())
    unlabelled = [source for source in sources if source.frames and source.y is None]
    tables = [table for source in unlabelled for table in source.frames]
    if not tables:
        return form, [[source] for source in sources]
    for table in tables:
        roles.refuse_total(table)
        if not form.regression:
            label_sets.gather(table, form.options, form.label)
    if not form.columns:
        form = roles.with_label(form, tables, ask=not resuming)
    for table in tables:
        roles.name_columns(table, form)
        table.label = roles.label_in(table, form)
    form = _with_decimals(replace(form, label=form.label or tables[0].label), tables)
    if not (form.regression or label_sets.has_several(tables, form.options)):
        roles.respell_labels(tables, form)
        if not form.shape:
            form = replace(form, numbered=roles.has_numbered_classes(tables))
    options = form.options
    if options.time_column and options.date_order == "auto":
        order: Any = cells.date_order(tables, options.time_column)
        options = replace(options, date_order=order or "auto")
    found = [roles.arranged(s, options) if s in unlabelled else [s] for s in sources]
    if options.time_column:
        _refuse_overlaps([each for domains in found for each in domains], options)
    return form, [[roles.labelled(d, form) if d.y is None else d for d in each] for each in found]


def without_labels(form: Form, table: Frame, takes_images: bool) -> Contents:
    """A table of inputs. For a form that has no columns, it holds images, or numbers in order."""
    found = Contents(name=table.name, where=table.name)
    if form.columns:
        roles.name_columns(table, form)
        roles.require_a_column(table, form)
        _with_decimals(form, [table])
        return replace(found, frames=[table])
    names = [name for name in table.columns if name.lower() not in LABEL_NAMES]
    if takes_images:
        names = [name for name in names if roles.kind_of([table], name, form.options) == "image"]
        if len(names) != 1:
            raise InputError(f"{table.name} needs one column of image paths, and has {len(names)}")
        return replace(found, pictures=columns.pictures(table, names[0]))
    if (len(names),) != form.shape:
        raise InputError(
            f"{table.name} has {len(names)} columns ({listed(names)}), but the model takes inputs "
            f"of shape {form.shape}"
        )
    cells.settle_decimals([table], names, form.options.decimal, {})
    return replace(found, x=np.stack([cells.numbers(table, name) for name in names], axis=1))


def with_features(
    form: F,
    sources: Sequence[Contents],
    trains: Sequence[np.ndarray],
    modality: str,
    settled: bool,
) -> F:
    """The form with the sources' new columns and categories. `inputs.surveyed` has the rest."""
    tables: list[Frame] = []
    table_trains: list[np.ndarray] = []
    for source, train in zip(sources, trains, strict=True):
        if source.frames:
            tables += source.frames
            table_trains += np.split(train, np.cumsum(list(map(len, source.frames)))[:-1])
    if not settled:
        if (wider := roles.with_new_columns(form, tables, modality)) is not form:
            form = _with_decimals(wider, tables)
        form = columns.extended(form, tables, table_trains)
    for source in sources:
        if source.frames:
            read_features(form, source)
    return form


def read_features(form: Form, source: Contents) -> None:
    """Gives a source its tables' own features as `x`, and any column of images as `pictures`."""
    parts = [columns.features(form, table) for table in source.frames]
    source.x = arrays.concatenated(source.where, parts)
    for column in form.columns:
        if column.kind == "image":
            source.pictures = _pictures(source, column.name)


def for_encoder(form: Form, source: Contents) -> list[list[Any]]:
    """The cells of each of a source's columns of texts or images."""
    names = [column.name for column in form.columns if column.kind == form.modality]
    if form.modality == "image":
        return [images.for_encoder(_pictures(source, name), form.white) for name in names]
    return [[text for f in source.frames for text in columns.texts(f, name)] for name in names]


def image_cells(form: Form, source: Contents) -> list[list[Any]]:
    """The path or the bytes of each image, for each of a source's columns of them."""
    names = [column.name for column in form.columns if column.kind == "image"]
    return [[content for _, content in _pictures(source, name)] for name in names]


def _pictures(source: Contents, name: str) -> list[images.Picture]:
    return [picture for table in source.frames for picture in columns.pictures(table, name)]


def _with_decimals(form: F, tables: Sequence[Frame]) -> F:
    """Gives each table its decimal mark, and the form those of any new separators."""
    names = [column.name for column in form.columns if column.kind == "number"]
    names += filter(None, [*sorted({table.label for table in tables}), form.options.time_column])
    found = cells.settle_decimals(tables, names, form.options.decimal, dict(form.decimals))
    return replace(form, decimals=tuple(found.items()))


def _refuse_overlaps(sources: Sequence[Contents], options: Options) -> None:
    """A stream in order of time must not go back in it, or it would learn from its future."""
    for source in sources:
        if not source.frames:
            raise InputError(f"{source.where} is not a table, so it has no --time-column")
    for earlier, later in itertools.pairwise(sources):
        end = roles.times(earlier.frames[0][-1:], options)[0]
        if roles.times(later.frames[0][:1], options)[0] < end:
            raise InputError(
                f"{later.where} starts before {earlier.where} ends, by column "
                f"{options.time_column!r}: give the stages in order of time, or as one table"
            )
