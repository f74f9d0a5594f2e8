"""Folders and zip files: what they hold, and which of their levels are domains, splits, classes."""

import collections
import functools
import os
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from cljax.checks import InputError, blaming, listed
from cljax.data.readers import images
from cljax.data.readers.contents import Contents, Options
from cljax.data.splits import SPELLINGS

_STRAY = ("__MACOSX", "__pycache__", "$RECYCLE.BIN", "System Volume Information", "@eaDir")
_MOST_MEMBER_BYTES = 2**29
_UTF8_NAMES = 0x800


@dataclass
class Tree:
    """A folder on the disk or in a zip file, less its hidden and system files.

    Attributes:
        files: By name, each file's path, or a function that gives its bytes.
    """

    where: Path
    files: dict[str, Any] = field(default_factory=dict)
    folders: dict[str, "Tree"] = field(default_factory=dict)

    def walk(self, place: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Path, Any]]:
        """Each file below, in order: the folders that lead to it, its name and its content."""
        for name in sorted(self.files | self.folders):
            if name in self.folders:
                yield from self.folders[name].walk((*place, name))
            else:
                yield place, self.where / name, self.files[name]

    def images(self) -> list[tuple[tuple[str, ...], Path, Any]]:
        return [file for file in self.walk() if file[1].suffix.lower() in images.SUFFIXES]

    def unreadable(self) -> list[Path]:
        """Images in formats that cannot be read, unless a readable copy lies beside them."""
        paths = [path for _, path, _ in self.walk() if path.suffix.lower() in images.UNREADABLE]
        copies = {path.with_suffix("") for _, path, _ in self.images()} if paths else set()
        return [path for path in paths if path.with_suffix("") not in copies]


def tree_of(path: Path) -> Tree:
    """A folder, or a zip file. A zip file of one folder reads as that folder does."""
    if path.is_dir():
        return _folder(path, set())
    with blaming(path, "make or fetch the zip file again"):
        archive, root = zipfile.ZipFile(path), Tree(path)
    for member in archive.infolist():
        name = member.filename
        if not member.flag_bits & _UTF8_NAMES:  # Zip tools on Unix write UTF-8 without saying so.
            name = name.encode("cp437", "replace").decode(errors="backslashreplace")
        *place, last = name.replace("\\", "/").removeprefix("./").split("/")
        if not any(map(_is_stray, (*place, last))):
            tree = root
            for part in filter(None, place):
                tree = tree.folders.setdefault(part, Tree(tree.where / part))
            if last:
                tree.files[last] = functools.partial(_member, archive, member)
    if len(root.folders) == 1:
        ((name, only),) = root.folders.items()
        if name.lower() not in SPELLINGS and (only.folders or not only.images()):
            return only if only.folders or not root.files else root
    return root


def domains_in(tree: Tree, name: str, options: Options) -> list[Contents]:
    """Images in a folder for each class, which may be inside folders of splits and of domains."""
    if unreadable := tree.unreadable():
        raise InputError(
            f"cannot read {unreadable[0]} ({len(unreadable):,} such files): convert them to JPEG "
            "or PNG, or remove them"
        )
    roots, notes = _splits(tree), _passed_over(tree)
    if not tree.folders:
        raise InputError(
            f"{tree.where} holds neither a folder of images for each class, nor idx files, nor a "
            "train.csv"
        )
    nested = {
        top.lower() for _, root in roots for each in root.folders.values() for top in each.folders
    }
    guessed = not options.class_depth and _repeats_classes(roots[0][1])
    if not (options.domain_folders or guessed):
        if not options.class_depth and {"train", "test"} <= {SPELLINGS.get(top) for top in nested}:
            raise InputError(
                f"{tree.where} has train and test folders inside its classes: put the classes "
                "inside train and test, or give --class-depth 1 to pool them"
            )
        return [_classes(roots, name, tree.where, options.class_depth, notes)]
    domains: dict[str, list[tuple[str, Tree]]] = collections.defaultdict(list)
    for split, root in roots:
        for place, path, _ in root.images():
            if not place:
                raise InputError(f"{path} is in no domain's folder: move it into one, or remove it")
        for domain, inner in sorted(root.folders.items()):
            domains[domain] += _splits(inner) if root is tree else [(split, inner)]
    if guessed:
        notes.append(
            "the top folders hold the same classes, so they are domains (--class-depth overrules)"
        )
    return [
        _classes(parts, domain, tree.where / domain, options.class_depth, notes)
        for domain, parts in domains.items()
    ]


def _is_stray(name: str) -> bool:
    return name.startswith(".") or name in _STRAY


def _folder(path: Path, seen: set[str]) -> Tree:
    if (real := os.path.realpath(path)) in seen:
        raise InputError(f"{path} is a link to a folder that was already read: remove it")
    seen.add(real)
    tree = Tree(path)
    with blaming(path, "check its permissions"), os.scandir(path) as entries:
        found = [(entry.name, entry.is_dir()) for entry in entries if not _is_stray(entry.name)]
    for name, is_folder in sorted(found):
        if is_folder:
            tree.folders[name] = _folder(path / name, seen)
        else:
            tree.files[name] = path / name
    for file in tree.files.values() if tree.folders else ():
        if file.suffix.lower() not in images.SUFFIXES and not os.path.exists(file):
            raise InputError(f"{file} is a link to nothing: mend or remove it")  # A class, perhaps.
    return tree


def _member(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> bytes:
    with blaming(f"{member.filename} in {archive.filename}", "unpack the zip file first"):
        if member.file_size > _MOST_MEMBER_BYTES:
            raise ValueError(f"it has {member.file_size:,} bytes")
        return archive.read(member)


def _splits(tree: Tree) -> list[tuple[str, Tree]]:
    """A tree's train, val and test folders, or else the tree as its own training split."""
    found = [(SPELLINGS.get(name.lower(), ""), each) for name, each in sorted(tree.folders.items())]
    trains = [each for split, each in found if split == "train"]
    if len(trains) == 1 and all(split for split, _ in found):
        return sorted(found, key=lambda pair: pair[0] != "train")
    if trains and trains[0].folders:  # With none inside it, "train" is a class like "car".
        raise InputError(
            f"{tree.where} has other folders beside train, val and test: move them out"
        )
    return [("train", tree)]


def _repeats_classes(root: Tree) -> bool:
    inner = [
        frozenset(name.lower() for name in _splits(each)[0][1].folders)
        for each in root.folders.values()
    ]
    same = len(inner) > 1 and len(set(inner)) == 1
    return same and len(inner[0]) > 1 and not inner[0] <= set(SPELLINGS)


def _classes(
    roots: Sequence[tuple[str, Tree]], name: str, where: Path, depth: int, notes: list[str]
) -> Contents:
    found = []
    for split, root in roots:
        inside = root.images()
        filled = {place[0] for place, _, _ in inside if place}
        for empty in sorted(set(root.folders) - filled) if root.folders or inside else [""]:
            raise InputError(f"{root.where / empty} holds no images: add some, or remove it")
        found += [(split, *file) for file in inside]
    splits, places, paths, contents = zip(*found, strict=True)
    for place, path in zip(places, paths, strict=True):
        if len(place) < max(depth, 1):
            raise InputError(f"{path} is in no class's folder: move it into one, or remove it")
    if not depth and len({place[0] for place in places}) < len(set(places)):
        deepest = max(places, key=len)
        raise InputError(
            f"{where} has folders within folders, such as {'/'.join(deepest)}: give --class-depth "
            f"1 if {deepest[0]} is a class, 2 if {'/'.join(deepest[:2])} is, or --domain-folders "
            f"if {deepest[0]} is a domain"
        )
    return Contents(
        name=name,
        where=str(where),
        pictures=list(zip(paths, contents, strict=True)),
        y=np.array(["/".join(place[: depth or 1]) for place in places]),
        split=np.array(splits),
        notes=notes,
    )


def _passed_over(tree: Tree) -> list[str]:
    in_splits = _splits(tree)[0][1] is not tree
    counts = collections.Counter(
        path.suffix.lower() or "no suffix"
        for place, path, _ in tree.walk()
        if path.suffix.lower() not in images.SUFFIXES or (in_splits and not place)
    )
    kinds = listed([f"{count:,} {suffix}" for suffix, count in counts.most_common()])
    return [f"passed over files in {tree.where}: {kinds}"] if counts else []
