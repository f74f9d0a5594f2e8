"""Reads all of a run's tables together: first their roles and labels, then their features."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from cljax.checks import InputError
from cljax.data.readers import cells, columns, roles
from cljax.data.readers.contents import LABEL_NAMES, Contents, Options
from cljax.data.readers.frames import Frame
from cljax.data.schema import Column, Schema


def with_labels(
    sources: Sequence[Contents], schema: Schema, fresh: bool, ask: bool
) -> tuple[Schema, list[list[Contents]]]:
    """Each source's domains, with their labels. A `fresh` schema gets its columns' roles."""
    frames, options = [frame for source in sources for frame in source.frames], schema.options
    for frame in frames:
        roles.refuse_total(frame)
    if not schema.columns:
        schema = roles.decided(frames, schema, ask)
    else:
        for frame in frames:
            roles.name_columns(frame, schema)
            frame.label = roles.label_in(frame, schema)
            roles.note_unused(frame, schema)
            columns.note_unseen(frame, schema)
    schema = replace(schema, decimals=settle_decimals(frames, schema, {f.label for f in frames}))
    if fresh and not schema.regression:
        schema = replace(schema, numbered=roles.has_numbered_classes(frames))
    if options.time_column and options.date_order == "auto":
        order = cells.date_order(frames, options.time_column)
        options = replace(options, date_order=order or "auto")  # type: ignore[arg-type]
    found = [roles.arranged(source, options) if source.frames else [source] for source in sources]
    if options.time_column:
        _refuse_overlaps([each for domains in found for each in domains], options)
    return schema, [[roles.labelled(d, schema) if d.frames else d for d in each] for each in found]


def settle_decimals(
    frames: Sequence[Frame], schema: Schema, labels: set[str]
) -> tuple[tuple[str, str], ...]:
    names = [column.name for column in schema.columns if column.kind == "number"]
    names += [*sorted(labels), *filter(None, [schema.options.time_column])]
    found = cells.settle_decimals(frames, names, schema.options.decimal, dict(schema.decimals))
    return tuple(found.items())


def with_features(
    sources: Sequence[Contents], trains: Sequence[np.ndarray], schema: Schema, fresh: bool
) -> Schema:
    """Gives each source its `x`, less an encoder's features. `trains` marks the training rows."""
    frames = [frame for source in sources for frame in source.frames]
    if fresh:
        found, x = columns.fitted(frames, schema, np.concatenate(trains))
        schema = replace(schema, columns=found)
    else:
        x = np.concatenate([columns.features(frame, schema) for frame in frames])
    parts = np.split(x, np.cumsum(list(map(len, trains)))[:-1])
    for source, part in zip(sources, parts, strict=True):
        source.x = part
    return schema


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


def by_position(frame: Frame, schema: Schema, images: bool) -> Schema:
    """Columns for a run that began with no table: one of image paths, or numbers in order."""
    names = [name for name in frame.columns if name.lower() not in LABEL_NAMES]
    kinds = {name: roles.kind_of([frame], name, schema.options) for name in names}
    if not images:
        return replace(schema, columns=tuple(Column(name=name) for name in names))
    found = [Column(name=name, kind="image") for name in names if kinds[name] == "image"]
    if len(found) != 1:
        raise InputError(f"{frame.name} needs one column of image paths, and has {len(found)}")
    return replace(schema, columns=tuple(found))
