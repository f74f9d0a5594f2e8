"""`read`, which decides one schema from all of a run's sources, and reads them by it."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np

from cljax.checks import Count, InputError, Natural
from cljax.data import arrays, datasets, inputs, splits
from cljax.data.catalogue import named, tfds
from cljax.data.catalogue.named import Folder
from cljax.data.datasets import Dataset, SplitBy
from cljax.data.readers import files, images, objects, paths
from cljax.data.readers.contents import Contents, Options, listed
from cljax.data.schema import Encode, Schema
from cljax.data.sources import unshifted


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
            The schema that comes back has any new classes after the old ones.
        encode: Turns texts or images into inputs. It is given paths, and decodes them itself.
        examples: If not 0, keep so many of each split: at random, or the first if `ordered`.
        announce: Is called with the schema before anything is encoded, to print it.
        resuming: What an earlier call decided of these same sources. Its label and its columns'
            kinds are kept, and not guessed again. If it has none, the likeliest guess is taken.

    Keyword Args:
        split_by, split_seed, ways, regression: As `dataset` has them.
        test_share: The share of each class that a split by example holds out. 0 makes no split.
        ordered: The rows are a stream in time. No split is made, and gaps are filled from the past.
        inputs: Whether arrays are "images", "sequences" that keep their shape, or integer "ids".
        image_size: The side to scale and crop images to; 0 decides from the images.
        class_depth: How many levels of folders name a class; 0 if there is only one.
        domain_folders: The top folders are domains, each with folders of classes.
        label_column, text_column: By name, or by number from 1 in a table with no header.
        time_column: Sorts the rows, and implies `ordered`. It is not a feature.
        domain_column: Cuts a table into a data set for each of its values.
        category_columns, ignore_columns: Columns to read as categories, and to leave out.
        header, decimal, date_order: "yes" or "no"; "point" or "comma"; "day" or "month" first.
        encoding: Of text tables, as Python names it.
    """
    fresh = schema is None
    schema, order, found, sets = _surveyed(sources, data_dir, schema, encode, options, resuming)
    if announce:
        announce(schema)
    inputs.check_encoder(schema, encode, found[0].where)
    for index, source in enumerate(found):
        if examples:
            rows = datasets.some_rows(sets[index], examples, None if schema.options.ordered else 0)
            sets[index], source = datasets.part_of(sets[index], rows), source.inputs_of(rows)
        if encode is not None:
            x = inputs.encoded(source, schema, encode)
            sets[index] = replace(sets[index], x=x, fingerprint=inputs.fingerprint(source, schema))
            if fresh:
                record = getattr(encode, "record", None)
                schema = replace(schema, shape=x.shape[1:], dtype=x.dtype.name, encoder=record)
    sets = [replace(data, schema=schema) for data in sets]
    return schema, [sets[index] for index in order]


def survey(sources: Any, data_dir: Folder = None, **options: Any) -> Schema:
    """The schema that `read` would decide with no encoder, even of text, which needs one."""
    return _surveyed(sources, data_dir, None, None, options)[0]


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
    schema: Schema | None,
    encode: Encode | None,
    given: dict[str, Any],
    resuming: Schema | None = None,
) -> tuple[Schema, list[int], list[Contents], list[Dataset]]:
    """The schema, the stages as indices, and each distinct domain as read and as a data set."""
    fresh, stored = schema is None, schema or Schema()
    if resuming:
        kept = ("label", "columns", "header")
        stored = replace(stored, **{name: getattr(resuming, name) for name in kept})
    schema = replace(stored, options=stored.options.changed(**given))
    sources = _as_list(sources)
    if not fresh:
        sources = [unshifted(s, schema) if isinstance(s, Dataset) else s for s in sources]
    named.check_available([s for s in sources if named.is_name(s)], data_dir)
    places, opened = [_place(source) for source in sources], {}
    known = [*schema.options.names, *schema.header, *(column.name for column in schema.columns)]
    for source, place in zip(sources, places, strict=True):
        if place not in opened:
            opened[place] = _opened(source, data_dir, schema.options, known, encode is not None)
            known += [
                n for each in opened[place] for f in each.frames if f.headed for n in f.columns
            ]
    flat = [each for domains in opened.values() for each in domains]
    schema = _with_declared(schema, flat, fresh)
    frames = [frame for each in flat for frame in each.frames]
    if frames:
        from cljax.data import tabular  # Arrow is slow to import.

        schema, cut = tabular.with_labels(flat, schema, fresh, ask=not resuming)
        pieces = dict(zip(flat, cut, strict=True))
        opened = {p: [d for each in domains for d in pieces[each]] for p, domains in opened.items()}
    elif schema.options.time_column or (fresh and schema.options.domain_column):
        raise InputError(f"{flat[0].where} is not a table, so it has no column of time or domain")
    found = [each for domains in opened.values() for each in domains]
    schema, sets = _with_classes(found, schema)
    if frames:
        tables = [index for index, each in enumerate(found) if each.frames]
        trains = [sets[index].split == splits.TRAIN for index in tables]
        decide = fresh or not stored.columns
        schema = tabular.with_features([found[index] for index in tables], trains, schema, decide)
    if fresh:
        first = sources[0] if named.is_name(sources[0]) else ""
        schema = replace(schema, modality=_modality(schema, found[0], encode))
    schema, xs = _with_inputs(found, schema, fresh)
    if fresh:
        schema = replace(schema, stretched=first in named.FEW_SHOT and not schema.modality)
    sets = [replace(d, x=x, columns=schema.feature_names) for d, x in zip(sets, xs, strict=True)]
    notes = [note for each in found for note in each.notes] + [n for f in frames for n in f.notes]
    notes = [*(resuming.notes if resuming else ()), *notes]  # Decisions are not made again.
    sizes = tuple((d.name, *np.bincount(d.split, minlength=3).tolist()) for d in sets)
    schema = replace(schema, notes=tuple(dict.fromkeys(notes)), sizes=sizes)  # type: ignore[arg-type]
    return schema, [found.index(each) for place in places for each in opened[place]], found, sets


def _as_list(sources: Any) -> list[Any]:
    """A list of sources, also from one source that is a pair, or a list of pairs or records."""

    def is_example(item: Any) -> bool:
        if isinstance(item, dict):
            return any(
                isinstance(value, str) or not hasattr(value, "__len__") for value in item.values()
            )
        return isinstance(item, tuple) and len(item) > 1 and np.ndim(item[1]) == 0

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
        return [objects.of_dataset(source)]
    if not isinstance(source, str | os.PathLike):
        return [objects.of_object(source, "data", options)]
    text = os.fspath(source)
    if named.is_name(source):
        if text not in named.AS_FILES:
            return [objects.of_dataset(named.load(text, data_dir, as_stored))]
        found = paths.contents_of(named.path_of(text, data_dir), options, known)
        return found if len(found) > 1 else [replace(found[0], name=text)]
    if text.startswith("tfds:"):
        parts = files.read_examples(tfds.converted(text[5:], options.image_size))
        return [Contents(name=text[5:], where=text, **parts)]
    if not text or not os.path.exists(Path(text).expanduser()):
        raise InputError(f"{text} does not exist, and is not one of {', '.join(named.NAMES)}")
    return paths.contents_of(Path(text).expanduser(), options, known)


def _with_declared(schema: Schema, sources: Sequence[Contents], fresh: bool) -> Schema:
    """A schema that follows sources which say themselves that they hold ids or quantities."""
    options = schema.options
    for source in sources:
        if source.quantities and not options.regression and not fresh:
            raise InputError(f"only one of the run and {source.where} is a regression")
        options = replace(options, regression=options.regression or source.quantities)
        if source.ids and fresh and options.inputs == "auto":
            options = replace(options, inputs="ids")
    return replace(schema, options=options)


def _with_classes(sources: Sequence[Contents], schema: Schema) -> tuple[Schema, list[Dataset]]:
    """Data sets with their splits and one numbering of classes, but with no inputs yet."""
    options = schema.options
    sets: list[Dataset] = []
    for source in sources:
        shape = np.shape(source.x) if source.x is not None else (len(source.pictures or source.y),)
        data = datasets.labelled(
            source.where,
            shape,
            source.y,
            source.split,
            class_names=source.class_names,
            groups=source.groups,
            regression=options.regression,
            split_by=options.split_by,
            split_seed=options.split_seed,
            ways=options.ways,
            test_share=0 if options.ordered else options.test_share,
        )
        if data.split_made and source.split is not None and len(np.unique(source.split)) > 1:
            source.notes.append(f"the split that {source.where} came with does not suit")
        if data.split_made:
            source.notes.append(f"a split is made {data.split_made}")
        taken = any(source.name == other.name for other in sets)
        sets.append(
            replace(data, name=f"{source.name} ({len(sets) + 1})" if taken else source.name)
        )
    if not options.regression and options.split_by != "class":  # Episodes match no names.
        spellings: dict[str, Sequence[str]] = {"the earlier data": schema.class_names}
        for source, data in zip(sources, sets, strict=True):
            spellings |= datasets.classes_by_split(source.where, data)
        arrays.refuse_alike(spellings)
    names = arrays.in_order(name for data in sets for name in data.class_names)
    if all(data.class_names == sets[0].class_names for data in sets):
        names = sets[0].class_names
    if schema.class_names:
        names = tuple(dict.fromkeys((*schema.class_names, *names)))
    arrays.check_classes(sources[-1].where, len(names))
    sets = [datasets.renumbered(data, names) for data in sets]
    if options.regression:
        return schema, sets
    counts = np.sum([np.bincount(data.y, minlength=len(names)) for data in sets], axis=0)
    return replace(schema, class_names=names, counts=tuple(counts.tolist())), sets


def _modality(schema: Schema, first: Contents, encode: Encode | None) -> str:
    """The kind of encoder that the data need, or take if it is given."""
    kinds = {column.kind: column.name for column in schema.columns}
    if "text" in kinds and "image" in kinds:
        raise InputError(
            f"{first.where} has text in column {kinds['text']!r} and images in {kinds['image']!r}, "
            "and a run has one encoder: name one of them in --ignore-columns"
        )
    if "text" in kinds:
        return "text"
    if "image" in kinds:
        return "image" if encode or len(schema.columns) > 1 else ""
    return "image" if encode and encode.modality == "image" and not schema.columns else ""


def _with_inputs(
    sources: Sequence[Contents], schema: Schema, fresh: bool
) -> tuple[Schema, list[np.ndarray]]:
    """Each source's inputs, or arrays of no width where an encoder is to make them."""
    pictures: list[images.Picture] = []
    for source in sources:
        for column in schema.columns if source.frames else ():
            if column.kind == "image":
                from cljax.data.readers.columns import pictures as pictures_in

                source.pictures = [p for f in source.frames for p in pictures_in(f, column.name)]
        pictures += source.pictures
    if fresh and (white := images.white_level(pictures)) != images.FULL_WHITE:
        schema = replace(schema, white=white)
        sources[0].notes.append(
            f"the 16-bit images fill {white.bit_length()} bits, so {white} is white"
        )
    if schema.modality:
        return schema, [np.empty((len(source.y), 0), np.float32) for source in sources]
    if fresh:
        return inputs.agreed(sources, schema)
    return schema, [
        inputs.of_pictures(source.where, source.pictures, schema)
        if source.pictures or source.x is None
        else inputs.of_array(source.where, source.x, schema, shifted=bool(source.frames))
        for source in sources
    ]
