"""Finds and reads a checkpoint's files, in a local folder or on the Hugging Face Hub."""

import hashlib
import json
import os
import re
import warnings
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  It teaches NumPy, and so safetensors, to read bfloat16.
import numpy as np
import safetensors
import safetensors.numpy

from cljax.checks import InputError

_WEIGHTS = "model.safetensors"
# A checkpoint that was saved with a task's head keeps the encoder's tensors under such a prefix.
_PREFIX = re.compile(r"^(vit|dinov2|resnet|bert|roberta|distilbert|mpnet)\.")


class Unreachable(InputError):
    """A file is not in the Hub's cache, and the Hub cannot be asked whether it exists."""


class Tensors:
    """A checkpoint's arrays by name, as float32.

    Attributes:
        sha256: The hash of the weights' file, or of the shards one after another.
    """

    def __init__(self, name: str, paths: list[Path]) -> None:
        self._name = name
        self._arrays: dict[str, np.ndarray] = {}
        digest = hashlib.sha256()
        for path in paths:
            try:
                with path.open("rb") as file:
                    hashlib.file_digest(file, lambda: digest)
                arrays = safetensors.numpy.load_file(path)
            except (OSError, TypeError, safetensors.SafetensorError) as error:
                raise damaged(path, error) from error
            # The Hub's cache links each large file to one that is named after its hash.
            stated = path.resolve().name
            named = len(paths) == 1 and re.fullmatch("[0-9a-f]{64}", stated)
            if named and stated != digest.hexdigest():
                raise damaged(path, "its hash is not the Hub's")
            for key, array in arrays.items():
                key = _PREFIX.sub("", key)
                key = re.sub(r"\.gamma$", ".weight", re.sub(r"\.beta$", ".bias", key))
                self._arrays[key] = array
        self.sha256 = digest.hexdigest()

    def __contains__(self, key: str) -> bool:
        return key in self._arrays

    def __getitem__(self, key: str) -> np.ndarray:
        if key not in self:
            raise InputError(
                f"{self._name} has no tensor {key}, which its config.json implies: "
                "use a complete checkpoint, saved by transformers or timm"
            )
        return self._arrays[key].astype(np.float32, copy=False)


class Repository:
    """The files of one model. The Hub is asked only for those that its cache lacks.

    Attributes:
        name: The Hub's name for the model, or the absolute path of its folder.
        revision: The Hub's commit, or None for a folder.
        config: The contents of config.json.
    """

    def __init__(self, name: str | os.PathLike[str], revision: str | None = None) -> None:
        if not isinstance(name, str | os.PathLike) or name == "":
            raise InputError(f"an encoder is given by a name or a folder, not {name!r}")
        folder = Path(name).expanduser()
        if folder.is_file():
            raise InputError(f"{name} is one file of a checkpoint: give its folder")
        self._local = folder.is_dir()
        self.name = str(folder.absolute()) if self._local else str(name)
        self.revision = revision
        if self._local and revision:
            raise InputError(f"{name} is a folder, which has no revisions: leave `revision` out")
        if not self._local and not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", self.name):
            raise InputError(
                f"{self.name!r} is neither a folder nor a name on the Hugging Face Hub: "
                "give a checkpoint's folder, or a name such as facebook/dinov2-small"
            )
        path = self.required("config.json")
        if not self._local:
            self.revision = path.parent.name  # Every other file then comes from the same commit.
        self.config: dict[str, Any] = read_json(path)

    def required(self, file: str) -> Path:
        if path := self._found(file):
            return path
        raise InputError(f"{self.name} has no {file}: correct the name, or add that file")

    def optional(self, file: str, must_know: bool = False) -> Any:
        """The contents of a JSON file, or None if the model has no such file.

        Args:
            must_know: Raise `Unreachable` if that cannot be found out, in place of a warning.
        """
        try:
            path = self._found(file)
        except Unreachable:
            if must_know:
                raise
            warnings.warn(
                f"assuming that {self.name} has no {file}, since the Hub is out of reach",
                stacklevel=2,
            )
            return None
        return path and read_json(path)

    def tensors(self, sha256: str | None = None) -> Tensors:
        """The weights that transformers would take, or else those that a record has the hash of."""
        stated = self.config.get("transformers_weights")
        tensors, unreachable = None, None
        for file in filter(None, [stated, _WEIGHTS, f"{_WEIGHTS}.index.json"]):
            try:
                paths = self._weight_files(Path(file).name)
            except Unreachable as error:
                unreachable = unreachable or error
                continue
            if paths:
                tensors = Tensors(self.name, paths)
                if sha256 in (None, tensors.sha256):
                    break
        if tensors is None:
            raise unreachable or InputError(
                f"{self.name} has no {_WEIGHTS}, and a pickle such as pytorch_model.bin is never "
                "opened because it can run code: convert it with transformers' save_pretrained"
            )
        return tensors

    def _weight_files(self, file: str) -> list[Path]:
        """A file of weights, or the shards that an index names, if the model has it."""
        if not (path := self._found(file)):
            return []
        if path.suffix != ".json":
            return [path]
        shards = sorted(set(read_json(path)["weight_map"].values()))
        return [self.required(Path(shard).name) for shard in shards]

    def at_hand(self, file: str) -> bool:
        return isinstance(self._looked_up(file), Path)

    def _looked_up(self, file: str) -> Path | bool | None:
        """The file on this disk, False if it is known not to exist, or None."""
        if self._local:
            return Path(self.name, file).is_file() and Path(self.name, file)
        from huggingface_hub import try_to_load_from_cache

        known = try_to_load_from_cache(self.name, file, revision=self.revision)
        return Path(known) if isinstance(known, str) else None if known is None else False

    def _found(self, file: str) -> Path | None:
        known = self._looked_up(file)
        if known is None:
            return self._downloaded(file)
        return known if isinstance(known, Path) else None

    def _downloaded(self, file: str) -> Path | None:
        from huggingface_hub import errors, hf_hub_download

        def unreachable(cause: str) -> InputError:
            return Unreachable(
                f"{self.name} is not a folder, and its {file} is not in the Hub's cache "
                f"({cause}): connect once, or copy the checkpoint here and give its folder"
            )

        if os.environ.get("CLJAX_OFFLINE"):
            raise unreachable("CLJAX_OFFLINE is set")
        try:
            return Path(hf_hub_download(self.name, file, revision=self.revision))
        except errors.LocalEntryNotFoundError as error:
            reply = getattr(error.__cause__, "response", None)
            if reply is not None and reply.status_code == 404:  # A mirror says no more than that.
                return None
            raise unreachable("the Hub cannot be reached, or refused") from error
        except errors.EntryNotFoundError:
            return None
        except errors.RevisionNotFoundError as error:
            raise InputError(
                f"{self.name} has no revision {self.revision!r}: give a branch, tag or commit"
            ) from error
        except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
            raise InputError(
                f"{self.name} is neither a folder nor a model that the Hub offers you: "
                "correct the name, or run `hf auth login` if the model is private or gated"
            ) from error
        except Exception as error:  # The HTTP library's own errors differ between versions.
            raise unreachable(one_line(error)) from error


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise damaged(path, error) from error


def damaged(path: Path, cause: object) -> InputError:
    return InputError(
        f"{path.resolve()} is damaged ({one_line(cause)}): delete it, and fetch {path.name} again"
    )


def one_line(cause: object) -> str:
    return str(cause).strip().partition("\n")[0] or type(cause).__name__
