"""`read`, which opens all of a run's sources, and makes data sets of them by one schema."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np

from cljax.checks import Count, InputError, Natural, listed
from cljax.data import arrays, datasets, labelling
from cljax.data.catalogue import named, tfds
from cljax.data.catalogue.named import Folder
from cljax.data.datasets import Dataset
from cljax.data.labelling import Labelling
from cljax.data.readers import files, objects, paths
from cljax.data.readers.contents import Contents, Options
from cljax.data.schema import inputs
from cljax.data.schema.form import Encode
from cljax.data.schema.schema import Schema
from cljax.data.splits import TRAIN, SplitBy


def read(
    sources: Any,
    data_dir: Folder = None,
    *,
    schema: Schema | None = None,
    encode: Encode | None = None,
    examples: Natural = 0,
    announce: Callable[[Schema], object] | None = None,
    resuming: Schema | None = None,
    **options: Any,
) -> tuple[Schema, list[Dataset]]:
    """Reads all of a run's sources in one way, and gives a data set for each of their domains.

    >>> table = {"mass": [3.0, None, 5.0, 1.0], "nest": list("abab"), "label": list("xxyy")}
    >>> schema, [birds] = read([table])
    >>> birds.columns
    ('mass', 'mass is missing', 'nest=a', 'nest=b')
    >>> schema.inputs({"mass": 2, "nest": "b"})
    array([[2., 0., 0., 1.]], dtype=float32)

    Args:
        sources: A list of them, or one. Each is a name, a path, "tfds:NAME", a DataFrame, a pair
            (x, y), a `Dataset`, any data set with `__len__` and `__getitem__`, or a mapping from
            splits to such objects. One that comes twice is read once.
        data_dir: Where named sets are kept, and downloaded to. By default it is `CLJAX_DATA`, or
            else the user's cache.
        schema: That of earlier data, to read these in the same way and with the same options.
            The schema that comes back has any new classes and features after the old ones.
        encode: Turns texts or images into inputs. It is given paths, and decodes them itself.
        examples: If not 0, keep so many of each split: at random, or the first if `ordered`.
        announce: Is called with the schema before anything is encoded, to print it.
        resuming: What an earlier call decided of these same sources. Its label, columns and
            units are kept, and not decided again. If it has none, the likeliest guess is taken.

    Keyword Args:
        split_by, split_seed, ways, regression: As `dataset` has them.
        test_share: The share of each class that a split by example holds out. 0 makes no split.
        smallest_tested: A class with fewer examples gives up none to such a split.
        standardize: Whether the schema's units scale floats. The data sets keep their own values.
        ordered: The rows are a stream in time. No split is made, and gaps are filled from the past.
        inputs: Whether arrays are "images", "sequences" that keep their shape, or integer "ids".
        image_size: The side to scale and crop images to; 0 decides from the images.
        class_depth: How many levels of folders name a class; 0 if there is only one.
        domain_folders: The top folders are domains, each with folders of classes.
        label_column, text_column: By name, or by number from 1 in a table with no header.
        label_columns: Columns of 0 and 1, each of which is a label that an example may have.
        label_separator: What stands between several labels in the label's column.
        several_labels: An example may have several. Lists and indicators show that themselves.
        time_column: Sorts the rows, and implies `ordered`. It is not a feature.
        domain_column: Cuts a table into a data set for each of its values.
        category_columns, ignore_columns: Columns to read as categories, and to leave out.
        header, decimal, date_order: "yes" or "no"; "point" or "comma"; "day" or "month" first.
        quotes: Whether double quotes wrap a text table's cells: "yes" or "no".
        encoding: Of text tables, as Python names it.
    """
    is_first = schema is None
    schema, order, domains, labellings = _surveyed(
        sources, data_dir, schema or Schema(), encode, options, resuming
    )
    if announce:
        announce(schema)
    if examples:
        seed = None if schema.options.ordered else 0
        kept = [datasets.some_rows(labels, examples, seed) for labels in labellings]
        domains = [each.inputs_of(rows) for each, rows in zip(domains, kept, strict=True)]
        labellings = list(map(labelling.part_of, labellings, kept))
    schema, parts = schema.with_examples(domains, labellings, encode)
    if resuming and len(resuming.units) + len(resuming.target_units):
        schema = replace(schema, units=resuming.units, target_units=resuming.target_units)
    if is_first and schema.options.ordered and any(column.gaps for column in schema.columns):
        from cljax.data.schema import columns  # Arrow is slow to import.

        tables = [table for domain in domains for table in domain.frames]
        train = np.concatenate([labels.split == TRAIN for labels in labellings])
        x = columns.filled_from_the_past(schema, tables, train, np.concatenate(parts))
        parts = np.split(x, np.cumsum(list(map(len, parts)))[:-1])
    found = []
    for domain, labels, x in zip(domains, labellings, parts, strict=True):
        if x.dtype == np.float32 and not domain.frames:
            arrays.to_floats(domain.where, x)  # A file of arrays has no way to say "a gap".
        known: dict[str, Any] = {"x": schema.filled(x) if domain.frames else x}
        if known["x"] is not x:
            known["gaps"] = np.isnan(x)
        if encode:
            known["keys"] = inputs.keys_of([domain], schema)
            known["fingerprint"] = inputs.fingerprint(domain, schema)
        found.append(Dataset(**vars(labels), **known, schema=schema))
    return schema, [found[index] for index in order]


def survey(sources: Any, data_dir: Folder = None, **options: Any) -> Schema:
    """The schema that `read` would decide with no encoder, even of text, which needs one."""
    return _surveyed(sources, data_dir, Schema(), None, options)[0]


def load(
    source: Any,
    data_dir: Folder = None,
    *,
    split_by: SplitBy = None,
    split_seed: Natural = 0,
    ways: Count = 5,
    regression: bool = False,
    image_size: Natural = 0,
    class_depth: Natural = 0,
    label_column: str = "",
    ignore_columns: Sequence[str] = (),
    decimal: Literal["auto", "point", "comma"] = "auto",
    **options: Any,
) -> Dataset:
    """Reads one source alone. `read` describes the arguments, and reads several in one way.

    The names are "mnist", "fashion_mnist" and "cifar100", split by image; "omniglot", "cifar_fs",
    "mini_imagenet" and "vgg_flowers", split by class, at 28x28x3; "banking77", "electricity" and
    "pacs"; and "digits", "glyphs", "textures", "palettes" and "sinusoid", which are generated.
    For a file or folder with such a name, write "./mnist".
    """
    options |= {"split_by": split_by, "split_seed": split_seed, "ways": ways, "decimal": decimal}
    options |= {"regression": regression, "image_size": image_size, "class_depth": class_depth}
    options |= {"label_column": label_column, "ignore_columns": ignore_columns}
    found = read([source], data_dir, **options)[1]
    if len(found) > 1:
        raise InputError(
            f"{source} holds the domains {listed([each.name for each in found])}: `read` gives "
            "them all, and a class depth (--class-depth) makes them classes instead"
        )
    return found[0]


def _surveyed(
    sources: Any,
    data_dir: Folder,
    schema: Schema,
    encode: Encode | None,
    options: dict[str, Any],
    resuming: Schema | None = None,
) -> tuple[Schema, list[int], list[Contents], list[Labelling]]:
    """The schema, the stages as indices, and each distinct domain with its labels."""
    sources = _as_list(sources)
    named.check_available([source for source in sources if named.is_name(source)], data_dir)
    schema = schema.with_options(**options)
    known = [*schema.known_columns, *(resuming.known_columns if resuming else ())]
    opened: dict[object, list[Contents]] = {}
    for source in sources:
        if (place := _place(source)) not in opened:
            opened[place] = _opened(source, data_dir, schema.options, known, encode is not None)
            tables = [table for each in opened[place] for table in each.frames]
            known += [name for table in tables if table.headed for name in table.columns]
    distinct = [each for found in opened.values() for each in found]
    is_first = not schema.shape
    schema, by_source, labellings = schema.with_sources(distinct, encode, resuming)
    if is_first and named.is_name(sources[0]) and sources[0] in named.FEW_SHOT:
        schema = replace(schema, stretched=not schema.modality)
    domains = [domain for each in by_source for domain in each]
    order = [
        domains.index(domain)
        for source in sources
        for each in opened[_place(source)]
        for domain in by_source[distinct.index(each)]
    ]
    return schema, order, domains, labellings


def _as_list(sources: Any) -> list[Any]:
    """A list of sources, also from one source that is a pair, or a list of pairs or records."""

    def is_example(item: Any) -> bool:
        if isinstance(item, dict):
            return any(
                isinstance(value, str) or not hasattr(value, "__len__") for value in item.values()
            )
        is_pair = isinstance(item, tuple) and len(item) > 1
        return is_pair and not isinstance(item[1], list) and np.ndim(item[1]) == 0

    if not isinstance(sources, list | tuple):
        return [sources]
    if not sources:
        raise InputError("there is nothing to read: give at least one source")
    is_pair = isinstance(sources, tuple) and len(sources) == 2
    if is_pair and not isinstance(sources[1], str | os.PathLike | tuple | Dataset):
        return [sources] if not objects.is_table(sources[1]) else list(sources)
    return [sources] if is_example(sources[0]) else list(sources)


def _place(source: Any) -> object:
    if not isinstance(source, str | os.PathLike):
        return id(source)
    return (
        source if named.is_name(source) else ("path", os.path.realpath(Path(source).expanduser()))
    )


def _opened(
    source: Any, data_dir: Folder, options: Options, known: Sequence[str], as_stored: bool
) -> list[Contents]:
    if isinstance(source, Dataset):
        return [inputs.of_dataset(source, source.name)]
    if not isinstance(source, str | os.PathLike):
        return paths.opened(source, options, known)
    text = os.fspath(source)
    if named.is_name(source):
        if text not in named.AS_FILES:
            return [inputs.of_dataset(named.load(text, data_dir, as_stored), text)]
        found = paths.contents_of(named.path_of(text, data_dir), options, known)
        return found if len(found) > 1 else [replace(found[0], name=text)]
    if text.startswith("tfds:"):
        parts = files.read_examples(tfds.converted(text[5:], options.image_size))
        return [Contents(name=text[5:], where=text, **parts)]
    if not text or not os.path.exists(Path(text).expanduser()):
        raise InputError(f"{text} does not exist, and is not one of {', '.join(named.NAMES)}")
    return paths.contents_of(Path(text).expanduser(), options, known)
