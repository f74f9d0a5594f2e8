"""Reads what a text checkpoint's side files say, as transformers and sentence-transformers do."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

from cljax.checks import InputError
from cljax.encoders.hub import Repository, Unreachable, read_json
from cljax.encoders.pooling import Pooling

_POOLINGS: dict[str, Pooling] = {
    "cls": "class",
    "cls_token": "class",
    "mean": "mean",
    "mean_tokens": "mean",
}
_SETTINGS_FILES = [
    f"sentence_{kind}_config.json" for kind in ("bert", "roberta", "distilbert", "xlm-roberta")
]
_GENERIC_TOKENIZERS = ("PreTrainedTokenizerFast", "TokenizersBackend")
"""With these classes, transformers takes tokenizer.json as it is."""


@dataclass(frozen=True, kw_only=True)
class TextSettings:
    """All that decides a text's features, besides the weights, tokenizer.json and the pooling.

    Attributes:
        max_tokens: Where a text is cut, or None for the network's own limit.
        lower_case: Whether a text is put in lower case before anything else.
        prefix: What is put before every text.
        pool_prefix: Whether the prefix's tokens count in the pooling.
        cut_side: The end from which a long text loses tokens.
        tokenizer_changes: Sections of tokenizer.json that are replaced.
        kept_features: How many of each pooled part's first features are kept, if not all.
    """

    max_tokens: int | None
    lower_case: bool
    prefix: str = ""
    pool_prefix: bool = True
    cut_side: str = "right"
    tokenizer_changes: dict[str, Any] = field(default_factory=dict)
    kept_features: int | None = None

    def to_record(self) -> dict[str, Any]:
        """Usual values are left out, so that a new setting changes no record or cache's name."""
        usual = dataclasses.asdict(TextSettings(max_tokens=None, lower_case=False))
        stated = {key: v for key, v in dataclasses.asdict(self).items() if v != usual[key]}
        return {"max_tokens": self.max_tokens, "lower_case": self.lower_case} | stated

    @classmethod
    def from_record(cls, stated: dict[str, Any]) -> "TextSettings":
        names = {each.name for each in dataclasses.fields(cls)}
        return cls(**{key: value for key, value in stated.items() if key in names})


def read_text_settings(
    repository: Repository, pooling: Pooling | None
) -> tuple[TextSettings, Pooling]:
    """A checkpoint's own settings, and its own pooling unless one is given."""
    sentence, pooler, model = _sentence_files(repository, pooling)
    overrides = sentence.get("tokenizer_args") or sentence.get("processor_kwargs") or {}
    stated = (repository.optional("tokenizer_config.json") or {}) | overrides
    spec = read_json(repository.required("tokenizer.json"))
    limits = [overrides.get("model_max_length"), sentence.get("max_seq_length")]
    side = stated.get("truncation_side") or (spec.get("truncation") or {}).get("direction", "right")
    prompt_name = model.get("default_prompt_name")
    settings = TextSettings(
        max_tokens=next(filter(None, limits), stated.get("model_max_length")),
        lower_case=bool(sentence.get("do_lower_case")),
        prefix=model["prompts"][prompt_name] if prompt_name else "",
        pool_prefix=pooler.get("include_prompt", True),
        cut_side=side.lower(),
        tokenizer_changes=_tokenizer_changes(spec, stated),
        kept_features=model.get("truncate_dim"),
    )
    return settings, pooling or _pooling_of(repository.name, pooler)


def _sentence_files(repository: Repository, pooling: Pooling | None) -> tuple[Any, Any, Any]:
    """The settings of sentence-transformers' transformer, of its pooling, and of the whole."""
    try:
        modules = repository.optional("modules.json", must_know=not pooling)
    except Unreachable as error:
        raise InputError(
            f"{repository.name}'s pooling is not known, since its modules.json is not in the Hub's "
            "cache and the Hub is out of reach: connect once, or choose the pooling"
        ) from error
    if not modules:
        return {}, {"pooling_mode": "mean"}, {}
    folders = {module["type"].rpartition(".")[2]: module["path"] for module in modules}
    if others := sorted(folders.keys() - {"Transformer", "Pooling", "Normalize"}):
        raise InputError(
            f"{repository.name} has a {others[0]} module after its transformer, which is not "
            "supported: wrap it with encoders.from_function"
        )
    sentence: Any = next(filter(None, map(repository.optional, _SETTINGS_FILES)), {})
    pooler = read_json(repository.required(f"{folders['Pooling']}/config.json"))
    return sentence, pooler, repository.optional("config_sentence_transformers.json") or {}


def _pooling_of(name: str, pooler: dict[str, Any]) -> Pooling:
    modes = [key for key, on in pooler.items() if key.startswith("pooling_mode_") and on]
    mode = str(pooler.get("pooling_mode") or "+".join(modes).removeprefix("pooling_mode_"))
    if mode not in _POOLINGS:
        raise InputError(
            f"{name} pools its tokens in a way that is not supported: "
            "choose the pooling 'mean' or 'class'"
        )
    return _POOLINGS[mode]


def _tokenizer_changes(spec: dict[str, Any], stated: dict[str, Any]) -> dict[str, Any]:
    """The sections of tokenizer.json that tokenizer_config.json overrules."""
    wanted: dict[str, Any] = {}
    if stated.get("split_special_tokens"):
        wanted["added_tokens"] = [token for token in spec["added_tokens"] if not token["special"]]
    if stated and stated.get("tokenizer_class") not in _GENERIC_TOKENIZERS:
        splitter = spec.get("pre_tokenizer") or {}
        if splitter.get("type") == "BertPreTokenizer":
            wanted["normalizer"] = {
                "type": "BertNormalizer",
                "clean_text": True,
                "handle_chinese_chars": stated.get("tokenize_chinese_chars", True),
                "strip_accents": stated.get("strip_accents"),
                "lowercase": stated.get("do_lower_case", True),
            }
        elif splitter.get("type") == "ByteLevel":
            space = stated.get("add_prefix_space", False)
            wanted["pre_tokenizer"] = splitter | {"add_prefix_space": space}
        elif stated.get("add_prefix_space") is False:
            marker = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "never"}
            steps = [{"type": "WhitespaceSplit"}, marker]
            wanted["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": steps}
    return {key: section for key, section in wanted.items() if section != spec.get(key)}
