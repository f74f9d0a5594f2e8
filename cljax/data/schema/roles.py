"""Which column of a run's tables is the label, which are features, and of what kind."""

import functools
import re
import statistics
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from cljax.checks import InputError, listed
from cljax.data import arrays
from cljax.data.readers import cells, images
from cljax.data.readers.contents import LABEL_NAMES, Contents, Options
from cljax.data.readers.frames import Frame, folded
from cljax.data.schema import label_sets
from cljax.data.schema.form import ENCODED, Column, Form
from cljax.data.splits import SPELLINGS

F = TypeVar("F", bound=Form)

_COUNTERS = ("", "id", "index", "unnamed: 0")  # In rows sorted by class, they give the answer away.
_TEXT_NAMES = ("text", "sentence", "review", "comment", "message", "question", "utterance")
_SAMPLE = 300
_FEW_ROWS = 20


def with_label(form: F, frames: Sequence[Frame], ask: bool) -> F:
    """A first form's header and label. With `ask`, a doubtful label is an error."""
    options, first = form.options, frames[0]
    form = replace(form, header=tuple(first.columns))
    for frame in frames[1:]:
        name_columns(frame, form)
    _require_named(frames, options)
    given = options.label_column or first.label
    names = [name for name in first.columns if not _has_other_role(name, options)]
    kinds = {n: kind_of(frames, n, options) for n in names if not given or n != first.find(given)}
    doubts = _doubts_of_spelling(frames, kinds, options)
    if given:
        first.cells(given)
        label = first.find(given) or ""
        if folded(label) in map(folded, options.ignore_columns):
            raise InputError(f"column {label!r} of {first.name} is both the label and ignored")
    else:
        try:
            label = _label(frames, kinds, options, ask)
        except InputError as error:
            doubts.insert(0, str(error))
    if doubts:
        raise InputError(". Also, ".join(doubts))
    return replace(form, label=label)


def _doubts_of_spelling(
    frames: Sequence[Frame], kinds: dict[str, str], options: Options
) -> list[str]:
    """All that the user must say about numbers and dates, so that one message can ask for it."""
    numbers = [name for name, kind in kinds.items() if kind == "number"]
    dates = [name for name, kind in kinds.items() if kind == "date"] + [options.time_column]
    checks: list[Callable[[], object]] = [
        functools.partial(cells.settle_decimals, frames, numbers, options.decimal, {})
    ]
    if options.date_order == "auto":
        checks += [functools.partial(cells.date_order, frames, name) for name in dates if name]
    doubts = []
    for check in checks:
        try:
            check()
        except InputError as error:
            doubts.append(str(error))
    return doubts


def with_new_columns(form: F, frames: Sequence[Frame], modality: str) -> F:
    """The form with each column that it lacks, unless that is empty or has another use.

    Args:
        modality: That of the encoder, which settles what a few rows leave in doubt.
    """
    first, options = frames[0], form.options
    if not form.header:
        _require_named(frames, options)
        form = replace(form, header=tuple(first.columns))
    spare = {folded(name): name for frame in reversed(frames) for name in _spare(frame, form)}
    if form.columns and not spare:
        return _noting_absent(form, frames)
    in_order = dict.fromkeys(folded(name) for frame in frames for name in frame.columns)
    names = [spare[key] for key in in_order if key in spare]
    kinds: dict[str, Any] = {name: kind_of(frames, name, options, modality) for name in names}
    words = [name for name, kind in kinds.items() if kind in ("category", "all different")]
    if not form.columns and modality == "text" and len(words) == 1 and "text" not in kinds.values():
        kinds[words[0]] = "text"
    left_out = {name: kind for name, kind in kinds.items() if kind in ("empty", "all different")}
    new = [
        Column(name=name, kind=kind, late=form.has_learnt_a_table)
        for name, kind in kinds.items()
        if name not in left_out
    ]
    if form.columns:
        _check_later(form, new, first)
    elif not new:
        beside = f" beside its label, {form.label!r}" if form.label else ""
        raise InputError(
            f"{first.name} has no feature column{beside}: if one holds text, give --text-column"
        )
    else:
        _note_passed_over(first, options, left_out)
    ids = [name for name, kind in left_out.items() if kind == "all different"]
    if ids and form.columns:
        first.notes.append(f"passed over new columns whose cells all differ: {listed(ids)}")
    form = replace(form, columns=(*form.columns, *new), passed_over=(*form.passed_over, *ids))
    return _noting_absent(form, frames, new if form.shape else ())


def name_columns(frame: Frame, form: Form) -> None:
    """Gives a table with no header the first table's names, with or without its label's."""
    if frame.is_sparse:
        zeros = pa.chunked_array([np.zeros(len(frame))])
        frame.columns |= {name: zeros for name in form.column_names if name not in frame.columns}
    is_numbered_alike = form.header[-1:] == tuple(frame.columns)[-1:]
    if frame.headed or (is_numbered_alike and {*form.header} <= {*frame.columns}):
        return  # Earlier releases left an empty column's number out of the header.
    unlabelled = [name for name in form.header if name != form.label]
    for names in (form.header, unlabelled, form.column_names):
        if len(names) == len(frame.columns):
            frame.columns = dict(zip(names, frame.columns.values(), strict=True))
            return
    raise InputError(
        f"{frame.name} has {len(frame.columns)} columns with no names, but the model's are "
        f"{listed(unlabelled or form.column_names)}: give those, or name them"
    )


def require_a_column(frame: Frame, form: Form) -> None:
    """Any column may be absent, but a table that has none of them is another table."""
    if not (frame.of_records or any(map(frame.find, form.column_names))):
        frame.cells(form.columns[0].name)


def label_in(frame: Frame, form: Form) -> str:
    """A table's label: that of the first, or else its one column that has no other use."""
    wanted = frame.label or form.options.label_column or form.label
    if wanted and (found := frame.find(wanted)) is not None:
        return found
    spare = [name for name in _spare(frame, form) if name not in form.header]
    choices = [name for name in spare if name.lower() in LABEL_NAMES] or spare
    if wanted and (form.options.label_column or not choices):
        frame.cells(wanted)
    if len(choices) != 1:
        raise _doubt(frame, choices)
    frame.notes.append(f"the label of {frame.name} is column {choices[0]!r}")
    return choices[0]


def _require_named(frames: Sequence[Frame], options: Options) -> None:
    """Each column that the user has named must be in some table."""
    for name in options.names:
        if not any(frame.find(name) is not None or frame.of_records for frame in frames):
            frames[0].cells(name)


def _check_later(form: Form, new: Sequence[Column], frame: Frame) -> None:
    for column in new:
        if column.kind in ENCODED or not form.has_learnt_a_table:
            held = f"{column.kind}s" if column.kind in ENCODED else "more than its images"
            raise InputError(
                f"{frame.name} has the new column {column.name!r}, but a model cannot begin to "
                f"take {held}: name it in --ignore-columns or --category-columns, or train again"
            )


def _note_passed_over(frame: Frame, options: Options, left_out: dict[str, str]) -> None:
    reasons = []
    for name in frame.columns:
        if name in left_out:
            reasons.append(f"{name} ({left_out[name]})")
        elif name != frame.label and folded(name) in _ignored(options):
            reasons.append(name or "the row numbers")
    if reasons:
        frame.notes.append(f"passed over columns: {listed(reasons)}")


def _noting_absent(form: F, frames: Sequence[Frame], new: Sequence[Column] = ()) -> F:
    if new:
        names = listed([column.name for column in new])
        frames[0].notes.append(f"new columns, which earlier rows count as gaps: {names}")
    for frame in frames:
        if frame.is_sparse:
            name_columns(frame, form)
    added = {column.name for column in new}
    earlier = tuple(column for column in form.columns if column.name not in added)
    if not form.shape:
        earlier = tuple(column for column in earlier if frames[0].find(column.name))
    for frame in frames:
        if earlier:
            require_a_column(frame, replace(form, columns=earlier))
        absent = [name for name in form.column_names if not frame.find(name)]
        if absent and not frame.of_records:
            frame.notes.append(f"{frame.name} lacks columns, which are gaps: {listed(absent)}")
    return form


def _doubt(frame: Frame, choices: Sequence[str]) -> InputError:
    if len(frame.columns) == 1:
        return InputError(
            f"{frame.name} reads as one column, so it has no labels: give an .npz or .csv file, or "
            "another table, with inputs and a label"
        )
    return InputError(
        f"which column of {frame.name} is the label? Give --label-column one of "
        f"{listed(choices or list(frame.columns), 20)}"
    )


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
        values = cells.numbers(frame[:], name)  # The text stays, since it may name domains too.
    else:
        values = cells.seconds(
            frame, name, "" if options.date_order == "auto" else options.date_order
        )
    frame.refuse(name, np.isnan(values), "which is no time: fill or remove it")
    return values


def has_numbered_classes(frames: Sequence[Frame]) -> bool:
    texts = (text for frame in frames for text in cells.distinct(frame, frame.label)[0])
    return all(re.fullmatch(r"0|-?[1-9]\d*", text) for text in texts)


def respell_labels(frames: Sequence[Frame], form: Form) -> None:
    """Labels stay as they were typed, unless a program has respelt a number or a boolean.

    A whole number that was written as a float loses its point, and TRUE or +1 joins an earlier
    class of that value. Codes such as 07 do so only in a model whose classes are numbers.
    """
    known, are_numbers = list(getattr(form, "class_names", ())), bool(form.numbered and form.shape)
    for frame in frames:
        texts, codes = cells.distinct(frame, frame.label)
        if not all(map(cells.is_number, texts)):
            continue
        are_codes = kind_of([frame], frame.label, form.options) == "category"
        if not are_codes and (are_numbers or not form.shape):
            fractions = np.array([cells.number_of(text, frame.decimal) % 1 > 0 for text in texts])
            remedy = "ask for --regression, or name the column in --category-columns"
            frame.refuse(frame.label, fractions[codes], f"a fraction: {remedy}")
        names = [text if are_codes else _less_point(text, frame.decimal) for text in texts]
        if pa.types.is_boolean(frame.cells(frame.label).type):
            names = [name.capitalize() for name in names]
        by_value = {cells.number_of(name): name for name in known}
        for index, name in enumerate(names):
            same = by_value.get(cells.number_of(name), name)
            is_code = are_codes or any(re.match(r"0\d", each) for each in (name, same))
            if (are_numbers or not is_code) and name not in known and same not in names:
                frame.notes.append(f"the label {name!r} of {frame.name} is the class {same!r}")
                names[index] = same
        known += names
        if names != texts:
            frame.columns[frame.label] = pa.chunked_array([pa.array(names).take(codes)])


def _less_point(text: str, decimal: str) -> str:
    value = cells.number_of(text, decimal or "point")
    mark = "," if decimal == "comma" else r"\."
    is_float = re.fullmatch(rf"-?(0|[1-9]\d*){mark}\d+([eE].+)?", text)
    return str(int(value)) if is_float and value.is_integer() else text


def labelled(source: Contents, form: Form) -> Contents:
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
    if form.regression:
        targets = [cells.numbers(f, f.label, cells.unit_of([f], f.label)) for f in frames]
        for frame, values in zip(frames, targets, strict=True):
            frame.refuse(frame.label, np.isnan(values), "so no label: fill or remove it")
        groups = joined("group") if have("group") else None
        return replace(source, y=np.concatenate(targets), split=split, groups=groups)
    if form.several or label_sets.has_several(frames, form.options):
        y, names = label_sets.indicators(frames, form.options)
        return replace(source, y=y, split=split, class_names=names)
    found = [_classes(frame) for frame in frames]
    arrays.refuse_alike({f.name: texts for f, (texts, _) in zip(frames, found, strict=True)})
    names = arrays.in_order(text for texts, _ in found for text in texts)
    numbers = {name: number for number, name in enumerate(names)}
    y = np.concatenate(
        [np.array([numbers[text] for text in texts])[codes] for texts, codes in found]
    )
    return replace(source, y=y, split=split, class_names=names)


def _classes(frame: Frame) -> tuple[list[str], np.ndarray]:
    texts, codes = cells.distinct(frame, frame.label)
    _refuse_gaps(frame, frame.label, texts, codes, "label")
    broken = np.array(["\n" in text for text in texts])[codes]
    frame.refuse(frame.label, broken, "a label of several lines: check its quotes")
    names = list(map(arrays.label_name, texts))
    arrays.refuse_alike({frame.name: names}, strict=True)
    return names, codes


def _refuse_gaps(frame: Frame, name: str, texts: list[str], codes: np.ndarray, role: str) -> None:
    """Among words, NA may be North America."""
    gaps = [text.lower() in cells.NO_VALUE for text in texts]
    if any(not (gap or cells.is_number(text)) for gap, text in zip(gaps, texts, strict=True)):
        for index in (index for index, text in enumerate(texts) if text.lower() == "na"):
            gaps[index] = False
            place = frame.place(name, int(np.argmax(codes == index)))
            frame.notes.append(f"{place}, which is taken for a {role}, not a gap")
    frame.refuse(name, np.array(gaps)[codes], f"so no {role}: fill or remove it")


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
    group = "group" if options.regression else ""
    names = ("split", group, options.time_column, options.domain_column)
    return [folded(name) for name in names if name]


def _ignored(options: Options) -> set[str]:
    wanted = map(folded, filter(None, (options.text_column, *options.category_columns)))
    return {*_COUNTERS, *map(folded, options.ignore_columns)} - {*wanted, *_used(options)}


def _has_other_role(name: str, options: Options) -> bool:
    if folded(name) in map(folded, filter(None, (options.text_column, *options.category_columns))):
        return False
    return folded(name) in (*_ignored(options), *_used(options))


def _spare(frame: Frame, form: Form) -> list[str]:
    """A table's columns that have no use yet."""
    used = {frame.label, *map(frame.find, [form.label, *form.column_names, *form.passed_over])}
    return [n for n in frame.columns if n not in used and not _has_other_role(n, form.options)]


def kind_of(frames: Sequence[Frame], name: str, options: Options, modality: str = "") -> str:
    """What most of a column's cells are. Reading it then names any cell that is not that."""
    frames = [frame for frame in frames if frame.find(name) is not None]
    types = [frame.cells(name).type for frame in frames]
    if folded(name) == folded(options.text_column) != "" or frames[0].of_texts:
        return "text"
    if folded(name) in map(folded, options.category_columns) or any(
        map(pa.types.is_dictionary, types)
    ):
        return "category"
    if any(kind in (pa.binary(), pa.large_binary()) for kind in types):
        return "image"
    if name.isdecimal() and all(frame.is_sparse for frame in frames):
        return "number"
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
    # A few short phrases that all differ may well be categories, unless there is an encoder.
    is_clear = rows >= _FEW_ROWS or (modality == "text" and not options.text_column)
    if words >= 8 or (share > 0.5 and ((words >= 3 and is_clear) or name.lower() in _TEXT_NAMES)):
        return "text"
    return "all different" if share > 0.9 and rows >= _FEW_ROWS else "category"


def _label(frames: Sequence[Frame], kinds: dict[str, str], options: Options, ask: bool) -> str:
    """The column named like a label, or else the only one of categories, if there is no doubt."""
    first = frames[0]
    names = [name for name, kind in kinds.items() if kind != "empty" or name.lower() in LABEL_NAMES]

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
            raise _doubt(first, named)
        return named[0]
    categories = [] if options.regression else [n for n in names if kinds[n] == "category"]
    found, ys = called("category") if not options.regression else [], called("y")
    if ys and not found:
        is_place = called("x") and names.index(called("x")[0]) == names.index(ys[0]) - 1
        if ask and not categories and is_place and ys[0] != names[-1]:
            raise _doubt(first, names)
        if not categories or ys[0] in categories:
            return ys[0]
        if ask and not is_place and has_few_values(ys[0]) and names[-1] not in categories:
            raise _doubt(first, [*categories, *ys])
    plain = [name for name in names if kinds[name] not in ("text", "image", "all different")]
    found = found or categories or (plain if len(plain) == 1 < len(names) else [])
    last, numeric = names[-1] if names else "", [name for name in names if kinds[name] == "number"]

    def doubt() -> InputError:
        offered = [n for n in names if n in categories or (n in numeric and has_few_values(n))]
        return _doubt(first, offered if categories else names)

    if len(found) != 1 or (ask and found[0] != last and last in categories):
        raise doubt()
    if ask and found[0] != last and last in numeric and has_few_values(last):
        others = numeric[:-1][-20:]  # Among many columns of counts, the last is nothing special.
        if not others or not all(map(has_few_values, others)) or len(others) < 3:
            raise doubt()
    return found[0]
