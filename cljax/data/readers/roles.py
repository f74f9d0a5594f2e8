"""Which column of a run's tables is the label, which are features, and of what kind."""

import re
import statistics
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from cljax.checks import InputError
from cljax.data import arrays
from cljax.data.readers import cells, images
from cljax.data.readers.contents import LABEL_NAMES, Contents, Options, listed
from cljax.data.readers.frames import Frame, folded
from cljax.data.schema import Column, Schema
from cljax.data.splits import SPELLINGS

_COUNTERS = ("", "id", "index", "unnamed: 0")  # In rows sorted by class, they give the answer away.
_TEXT_NAMES = ("text", "sentence", "review", "comment", "message", "question", "utterance")
_SAMPLE = 300


def decided(frames: Sequence[Frame], schema: Schema, ask: bool) -> Schema:
    """A first schema's label and its columns' kinds. With `ask`, a doubtful label is an error."""
    options, first = schema.options, frames[0]
    schema = replace(schema, header=tuple(first.columns))
    for frame in frames[1:]:
        name_columns(frame, schema)
    for name in options.names:
        next((frame for frame in frames if frame.find(name) is not None), first).cells(name)
    given = options.label_column or first.label
    label = first.find(given) if given else None
    if given and label is None:
        first.cells(given)
    if label is not None and folded(label) in map(folded, options.ignore_columns):
        raise InputError(f"column {label!r} of {first.name} is both the label and ignored")
    names = [name for name in first.columns if name == label or not _has_other_role(name, options)]
    kinds = {name: kind_of(frames, name, options) for name in names}
    if label is None:
        label = _label(frames, kinds, options, ask)
    kinds.pop(label)
    columns = tuple(
        Column(name=name, kind=kind)  # type: ignore[arg-type]
        for name, kind in kinds.items()
        if kind not in ("empty", "all different")
    )
    if not columns:
        raise InputError(
            f"{first.name} has no feature column beside its label, {label!r}: if one holds text, "
            "give --text-column"
        )
    reasons = {name: f"{name} ({kind})" for name, kind in kinds.items()}
    kept = {label, *(column.name for column in columns)}
    skipped = [
        reasons.get(name, name or "the row numbers") for name in first.columns if name not in kept
    ]
    skipped = [name for name in skipped if folded(name) not in _used(options)]
    if skipped:
        first.notes.append(f"passed over columns: {listed(skipped)}")
    schema = replace(schema, label=label, columns=columns)
    for frame in frames[1:]:
        frame.label = label_in(frame, schema)
        for name in _spare(frame, schema):
            if name != frame.label and first.find(name) is None:
                raise InputError(
                    f"{frame.name} differs from {first.name} in column {name!r}: rename it, or "
                    "name it in --ignore-columns"
                )
    first.label = label
    return schema


def name_columns(frame: Frame, schema: Schema) -> None:
    """Gives a table with no header the first table's names, with or without its label's."""
    features = [column.name for column in schema.columns]
    unlabelled = [name for name in schema.header if name != schema.label]
    for names in (schema.header, unlabelled, features):
        if not frame.headed and len(names) == len(frame.columns):
            frame.columns = dict(zip(names, frame.columns.values(), strict=True))
            return


def label_in(frame: Frame, schema: Schema) -> str:
    """A later table's label: that of the first, or else its one column that has no other use."""
    wanted = frame.label or schema.options.label_column or schema.label
    if wanted and (found := frame.find(wanted)) is not None:
        return found
    for column in schema.columns:
        frame.cells(column.name)
    spare = [name for name in _spare(frame, schema) if name not in schema.header]
    named = [name for name in spare if name.lower() in LABEL_NAMES]
    if schema.options.label_column or len(named or spare) != 1:
        frame.cells(wanted or "label")
    frame.notes.append(f"the label of {frame.name} is column {(named or spare)[0]!r}")
    return (named or spare)[0]


def note_unused(frame: Frame, schema: Schema) -> None:
    if unused := [n for n in _spare(frame, schema) if n != frame.label and n not in schema.header]:
        frame.notes.append(f"passed over new columns of {frame.name}: {listed(unused)}")


def arranged(source: Contents, options: Options) -> list[Contents]:
    """A source's tables in order of time, and cut into domains, where columns say so."""
    frames = list(source.frames)
    if options.time_column:
        frames = [frame[np.argsort(times(frame, options), kind="stable")] for frame in frames]
    if not options.domain_column or frames[0].find(options.domain_column) is None:
        return [replace(source, frames=frames)]
    domains: dict[str, list[Frame]] = {}
    for frame in frames:
        names, codes = cells.distinct(frame, options.domain_column)
        _refuse_gaps(frame, options.domain_column, names, codes, "domain")
        for code, name in enumerate(names):
            domains.setdefault(name, []).append(frame[np.flatnonzero(codes == code)])
    arrays.refuse_alike({source.where: list(domains)}, "domain", strict=True)
    numbered = all(name.isdecimal() for name in domains) and not options.ordered
    return [
        replace(source, name=name, where=f"domain {name} of {source.where}", frames=domains[name])
        for name in (arrays.in_order(domains) if numbered else domains)
    ]


def times(frame: Frame, options: Options) -> np.ndarray:
    name = options.time_column
    if kind_of([frame], name, Options()) == "number":
        values = cells.numbers(frame, name)
    else:
        values = cells.seconds(
            frame, name, "" if options.date_order == "auto" else options.date_order
        )
    frame.refuse(name, np.isnan(values), "which is no time: fill or remove it")
    return values


def has_numbered_classes(frames: Sequence[Frame]) -> bool:
    return all(cells.is_number(t) for f in frames for t in cells.distinct(f, f.label)[0])


def labelled(source: Contents, schema: Schema) -> Contents:
    """A source with its labels, and any split and groups, taken from its tables."""
    frames = source.frames

    def joined(name: str) -> np.ndarray:
        found = [cells.distinct(frame, name) for frame in frames]
        return np.concatenate([np.array(texts)[codes] for texts, codes in found])

    def have(name: str) -> bool:
        return all(frame.find(name) not in (None, frame.label) for frame in frames)

    split = None
    if frames[0].split:
        split = np.repeat([frame.split or "" for frame in frames], list(map(len, frames)))
    elif have("split"):
        texts, codes = cells.distinct(frames[0], "split")
        unknown = np.array([text.lower() not in SPELLINGS for text in texts])[codes]
        frames[0].refuse("split", unknown, "which is not train, val or test: correct it")
        split = joined("split")
    if schema.regression:
        targets = [cells.numbers(f, f.label, cells.unit_of([f], f.label)) for f in frames]
        for frame, values in zip(frames, targets, strict=True):
            frame.refuse(frame.label, np.isnan(values), "so no label: fill or remove it")
        groups = joined("group") if have("group") else None
        return replace(source, y=np.concatenate(targets), split=split, groups=groups)
    found = [_classes(frame, schema.numbered) for frame in frames]
    arrays.refuse_alike({f.name: texts for f, (texts, _) in zip(frames, found, strict=True)})
    names = arrays.in_order(text for texts, _ in found for text in texts)
    numbers = {name: number for number, name in enumerate(names)}
    y = np.concatenate(
        [np.array([numbers[text] for text in texts])[codes] for texts, codes in found]
    )
    return replace(source, y=y, split=split, class_names=names)


def _classes(frame: Frame, numbered: bool) -> tuple[list[str], np.ndarray]:
    texts, codes = cells.distinct(frame, frame.label)
    _refuse_gaps(frame, frame.label, texts, codes, "label")
    broken = np.array(["\n" in text for text in texts])[codes]
    frame.refuse(frame.label, broken, "a label of several lines: check its quotes")
    arrays.refuse_alike({frame.name: texts}, strict=True)
    if numbered and all(map(cells.is_number, texts)):
        plain = [text.removeprefix("-").isdecimal() for text in texts]
        if not all(plain):
            values = cells.numbers(frame, frame.label, cells.unit_of([frame], frame.label))
            frame.refuse(frame.label, values % 1 != 0, "a fraction: ask for --regression")
            values = values[np.unique(codes, return_index=True)[1]]
        texts = [str(int(text if plain[i] else values[i])) for i, text in enumerate(texts)]
    return list(map(arrays.label_name, texts)), codes


def _refuse_gaps(frame: Frame, name: str, texts: list[str], codes: np.ndarray, role: str) -> None:
    gaps = np.array([text.lower() in cells.NO_VALUE for text in texts])[codes]
    frame.refuse(name, gaps, f"so no {role}: fill or remove it")


def refuse_total(frame: Frame) -> None:
    """Stops at a last row that sums up the others. A class may be called "sum" all the same."""
    if not frame.separator or len(frame) < 3:
        return
    last = {name: column[-1].as_py() for name, column in frame.columns.items()}

    def adds_up(name: str) -> bool:
        values = [
            cells.number_of(c) for c in frame.columns[name][:-1].to_pylist() if cells.is_number(c)
        ]
        return bool(np.isclose(sum(values), cells.number_of(last[name]), rtol=0.01))

    for name, cell in last.items():
        found = re.fullmatch(r"(grand )?totals?:?|(sum):?", cell.lower())
        if found and frame.columns[name].to_pylist().count(cell) == 1:
            numeric = [key for key, each in last.items() if cells.is_number(each)]
            if not found[2] or (numeric and all(map(adds_up, numeric))):
                raise InputError(
                    f"line {frame.lines[-1]} of {frame.name} is a total, not an example: remove it"
                )


def _used(options: Options) -> list[str]:
    names = ("split", "group" * options.regression, options.time_column, options.domain_column)
    return [folded(name) for name in names if name]


def _has_other_role(name: str, options: Options) -> bool:
    if folded(name) in map(folded, filter(None, (options.text_column, *options.category_columns))):
        return False
    return folded(name) in (*_COUNTERS, *_used(options), *map(folded, options.ignore_columns))


def _spare(frame: Frame, schema: Schema) -> list[str]:
    features = {frame.find(column.name) for column in schema.columns}
    return [
        n for n in frame.columns if n not in features and not _has_other_role(n, schema.options)
    ]


def kind_of(frames: Sequence[Frame], name: str, options: Options) -> str:
    """What most of a column's cells are. Reading it then names any cell that is not that."""
    frames = [frame for frame in frames if frame.find(name) is not None]
    types = [frame.cells(name).type for frame in frames]
    if folded(name) == folded(options.text_column) != "":
        return "text"
    if folded(name) in map(folded, options.category_columns) or any(
        map(pa.types.is_dictionary, types)
    ):
        return "category"
    if any(kind in (pa.binary(), pa.large_binary()) for kind in types):
        return "image"
    sample = [cell for frame in frames for cell in cells.sample(frame, name, _SAMPLE)]
    if not sample:
        return "empty"
    suffixes = images.SUFFIXES + images.UNREADABLE
    tests = {
        "number": cells.is_number,
        "date": cells.is_date,
        "image": lambda cell: cell.lower().endswith(suffixes),
    }
    for kind, test in tests.items():
        if 2 * sum(map(test, sample)) >= len(sample):
            return kind
    rows = sum(map(len, frames))
    share = len({text for frame in frames for text in cells.distinct(frame, name)[0]}) / rows
    # Chinese and Japanese take three bytes a character, and no spaces.
    words = statistics.mean(
        len(c.split()) + (len(c.encode()) > 2.5 * len(c)) * len(c) / 3 for c in sample
    )
    if words >= 8 or (share > 0.5 and (words >= 3 or name.lower() in _TEXT_NAMES)):
        return "text"
    return "all different" if share > 0.9 and rows >= 20 else "category"


def _label(frames: Sequence[Frame], kinds: dict[str, str], options: Options, ask: bool) -> str:
    """The column named like a label, or else the only one of categories, if there is no doubt."""
    first = frames[0]
    names = [name for name, kind in kinds.items() if kind != "empty" or name.lower() in LABEL_NAMES]

    def doubt(choices: Sequence[str]) -> InputError:
        return InputError(
            f"which column of {first.name} is the label? Give --label-column one of "
            f"{listed(choices or list(first.columns), 20)}"
        )

    def has_few_values(name: str) -> bool:
        texts = {t for f in frames if f.find(name) is not None for t in cells.distinct(f, name)[0]}
        few = 2 <= len(texts) <= max(2, min(10, sum(map(len, frames)) // 4))
        whole = (
            all(cells.is_number(t) and not cells.number_of(t) % 1 for t in texts) if few else False
        )
        return whole and len(texts) < sum(map(len, frames))

    def called(*words: str) -> list[str]:
        return [name for name in names if name.lower() in words]

    if named := called(*LABEL_NAMES[:4]):
        if len(named) > 1:
            raise doubt(named)
        return named[0]
    categories = [] if options.regression else [n for n in names if kinds[n] == "category"]
    found, ys = called("category") if not options.regression else [], called("y")
    if ys and not found:
        is_place = called("x") and names.index(called("x")[0]) == names.index(ys[0]) - 1
        if ask and not categories and is_place and ys[0] != names[-1]:
            raise doubt(names)
        if not categories or ys[0] in categories:
            return ys[0]
        if ask and not is_place and has_few_values(ys[0]) and names[-1] not in categories:
            raise doubt([*categories, *ys])
    plain = [name for name in names if kinds[name] not in ("text", "image", "all different")]
    found = found or categories or (plain if len(plain) == 1 < len(names) else [])
    if len(found) != 1:
        raise doubt(found or names)
    last, numeric = names[-1], [name for name in names if kinds[name] == "number"]
    if ask and found[0] != last and last in categories:
        raise doubt([found[0], last])
    if ask and found[0] != last and last in numeric and has_few_values(last):
        others = numeric[:-1][-20:]  # Among many columns of counts, the last is nothing special.
        if not others or not all(map(has_few_values, others)) or len(others) < 3:
            raise doubt([found[0], last])
    return found[0]
