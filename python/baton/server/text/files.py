"""The tokenizer and chat templates of a model, as plain data that can be sent to a gateway."""

from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from baton.models.loader.source import read_optional_json, read_text
from baton.server.text.tiktoken_model import convert_ranks
from baton.server.text.vocab_files import convert_vocabulary
from baton.utils.errors import StartupError

BUILT_IN_TEMPLATES = {path.stem: path for path in Path(__file__).with_name("templates").glob("*.jinja")}
# Up to transformers 4 these add a BOS unless `add_bos_token` is false. DeepSeek's tokenizer.json relies on that.
_BOS_CLASSES = ("LlamaTokenizer", "CodeLlamaTokenizer", "GemmaTokenizer", "CohereTokenizer")
_KIMI_CLASS, _QWEN_CLASS = "TikTokenTokenizer", "Qwen2Tokenizer"


class AddedToken(Struct, frozen=True):
    """A token that is added to the vocabulary, as tokenizer_config.json lists it."""

    content: str
    special: bool = False
    lstrip: bool = False
    rstrip: bool = False
    normalized: bool = False
    single_word: bool = False


class TextFiles(Struct, frozen=True):
    """A model's tokenizer, special tokens and chat templates."""

    tokenizer_json: str
    special_tokens: dict[str, str] = {}  # by role, such as "eos_token"; templates see them under these names
    chat_templates: dict[str, str] = {}  # by name, such as "default" and "tool_use"
    added_tokens: tuple[AddedToken, ...] = ()  # in id order; tokenizer.json may lack some
    needs_bos: bool = False  # even if tokenizer.json adds none
    sorts_tools: bool = False  # by their keys, at every depth, before a template sees them


NO_TEXT_FILES = TextFiles("")  # under --skip-tokenizer-init


class _NamedTemplate(Struct):
    """One of several chat templates in tokenizer_config.json."""

    name: str
    template: str


class _TokenizerConfig(Struct):
    """The fields of tokenizer_config.json that Baton reads."""

    tokenizer_class: str | None = None
    add_bos_token: bool | None = None
    chat_template: str | list[_NamedTemplate] | dict[str, str] | None = None
    added_tokens_decoder: dict[int, AddedToken] | None = None
    additional_special_tokens: list[str | AddedToken] | None = None
    extra_special_tokens: list[str | AddedToken] | dict[str, str | AddedToken] | None = None


def read_text_files(folder: Path, chat_template: Path | None = None) -> TextFiles:
    """Reads the tokenizer in `folder`. `chat_template`, a file or a built-in name, replaces all of its templates."""
    config_path = folder / "tokenizer_config.json"
    settings = read_optional_json(config_path)
    # As in transformers, the older special_tokens_map.json counts only beside a config of its own age.
    if "added_tokens_decoder" not in settings:
        settings |= read_optional_json(folder / "special_tokens_map.json")
    try:
        config = msgspec.convert(settings, _TokenizerConfig, str_keys=True)
    except msgspec.ValidationError as error:
        raise StartupError(f"{config_path} has a bad value ({error}); correct it.") from error
    special_tokens = _named_special_tokens(settings)
    return TextFiles(
        tokenizer_json=_tokenizer_json(folder, config),
        special_tokens=special_tokens,
        chat_templates={"default": _given_template(chat_template)} if chat_template else _templates(folder, config),
        added_tokens=_added_tokens(config, list(special_tokens.values())),
        needs_bos=(config.tokenizer_class or "").removesuffix("Fast") in _BOS_CLASSES
        and config.add_bos_token is not False,
        sorts_tools=config.tokenizer_class == _KIMI_CLASS,
    )


def _tokenizer_json(folder: Path, config: _TokenizerConfig) -> str:
    # The ranks go first, as in Kimi's own class: a tokenizer.json beside them may be a conversion with shifted ids.
    if config.tokenizer_class == _KIMI_CLASS and (ranks := folder / "tiktoken.model").exists():
        named = config.added_tokens_decoder or {}
        return convert_ranks(ranks, {id: (token.content, token.special) for id, token in named.items()})
    if not (folder / "tokenizer.json").exists():
        if (config.tokenizer_class or "").removesuffix("Fast") == _QWEN_CLASS and (folder / "merges.txt").exists():
            return convert_vocabulary(folder)
        raise StartupError(
            f"{folder} has neither tokenizer.json nor Kimi's tiktoken.model with its tokenizer_config.json; "
            "point --tokenizer-path at a model that has one, or use --skip-tokenizer-init."
        )
    return read_text(folder / "tokenizer.json")


def _named_special_tokens(settings: dict[str, Any]) -> dict[str, str]:
    named = {key: value for key, value in settings.items() if key.endswith("_token")}
    if isinstance(extra := settings.get("extra_special_tokens"), dict):
        named |= extra
    contents = {key: value.get("content") if isinstance(value, dict) else value for key, value in named.items()}
    return {key: content for key, content in contents.items() if isinstance(content, str)}


def _added_tokens(config: _TokenizerConfig, named: list[str]) -> tuple[AddedToken, ...]:
    tokens = {token.content: token for _, token in sorted((config.added_tokens_decoder or {}).items())}
    extra = config.extra_special_tokens
    unnamed = extra if extra and isinstance(extra, list) else config.additional_special_tokens or []
    for special in (*named, *unnamed):
        token = AddedToken(special) if isinstance(special, str) else special
        tokens[token.content] = msgspec.structs.replace(tokens.get(token.content, token), special=True)
    return tuple(tokens.values())


def _given_template(path: Path) -> str:
    if not path.exists() and str(path) not in BUILT_IN_TEMPLATES:
        raise StartupError(f"--chat-template {path} is no file; give one, or one of {', '.join(BUILT_IN_TEMPLATES)}.")
    if not (source := read_text(BUILT_IN_TEMPLATES.get(str(path), path))).strip():
        raise StartupError(f"--chat-template {path} is empty; save it again.")
    return source


def _templates(folder: Path, config: _TokenizerConfig) -> dict[str, str]:
    files = {path.stem: path for path in sorted(folder.glob("additional_chat_templates/*.jinja"))}
    if (default := folder / "chat_template.jinja").exists():
        files["default"] = default
    if files:
        return {name: read_text(path) for name, path in files.items()}
    if isinstance(config.chat_template, str):
        return {"default": config.chat_template}
    if isinstance(config.chat_template, list):
        return {entry.name: entry.template for entry in config.chat_template}
    return config.chat_template or {}
