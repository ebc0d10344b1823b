"""A model's tokenizer, chat template and stop ids, read from a Hugging Face folder."""

import copy
import functools
import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from typing import Any

from etils import epath
from tokenizers import AddedToken, Tokenizer

from agent_rl.chat.codec import Codec
from agent_rl.chat.template import Template
from agent_rl.chat.transcript import Transcript
from agent_rl.episode import Tool
from agent_rl.errors import UsageError
from agent_rl.files import MAX_SETTINGS_BYTES, MIB, read_text

MAX_TOKENIZER_BYTES = 256 * MIB
_KEPT_VARIANTS = 32
_JOINING_TOKENS = 2
_TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"
_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    _TOOL_TEMPLATE,
    "generation_config.json",
    "config.json",
)


class Chat:
    """Turns a model's conversations into token ids and back. Make one with `load`."""

    def __init__(self, files: Mapping[str, str], thinking: bool | None, tool_syntax: str):
        self._files = files
        settings = {**_json(files, "special_tokens_map.json"), **_json(files, "tokenizer_config.json")}
        tokenizer = _tokenizer(files, settings)
        sources = _templates(files, settings)
        variables: dict[str, Any] = {
            key: value["content"] if isinstance(value, dict) else value
            for key, value in settings.items()
            if key.endswith("_token") and isinstance(value, str | dict)
        }
        if thinking is not None:
            variables["enable_thinking"] = thinking
        self._codec = Codec(tokenizer, "".join(sources.values()))
        self._template = Template(sources, variables, self._codec, tool_syntax)
        self._variant = functools.lru_cache(_KEPT_VARIANTS)(self._make_variant)

        stops: list[Any] = [self._codec.controls[end] for end in self._template.ends]
        config = _json(files, "config.json")
        for source in (_json(files, "generation_config.json"), config, config.get("text_config") or {}):
            eos = source.get("eos_token_id")
            stops += eos if isinstance(eos, list) else [eos]
        stops.append(tokenizer.token_to_id(variables.get("eos_token", "")))
        if not all(stop is None or type(stop) is int for stop in stops):
            raise UsageError("eos_token_id must be a token id or a list of them. Write it without quotes.")
        self.stop_ids: tuple[int, ...] = tuple(dict.fromkeys(stop for stop in stops if stop is not None))
        """Every id that ends a reply. The template's end-of-turn marker comes first."""

    @classmethod
    def load(cls, folder: epath.PathLike, thinking: bool | None = None, tool_syntax: str = "auto") -> "Chat":
        """Reads a folder. The arguments mean what `model.thinking` and `model.tool_syntax` do."""
        paths = {name: epath.Path(folder) / name for name in _FILES}
        try:
            files = {name: _read(path) for name, path in paths.items() if path.exists()}
            return cls(files, thinking, tool_syntax)
        except UsageError as error:
            raise UsageError(f"{folder}: {error}") from error
        except (TypeError, ValueError, KeyError, AttributeError) as error:
            raise UsageError(
                f"{folder}: the tokenizer's settings have a malformed value ({type(error).__name__}: "
                f"{error}). Restore the original files."
            ) from error

    def save(self, folder: epath.PathLike) -> None:
        """Writes the tokenizer and template as they were read, and a generation config with `stop_ids`."""
        generation = {**_json(self._files, "generation_config.json"), "eos_token_id": list(self.stop_ids)}
        generation.pop("_from_model_config", None)  # With it, transformers may prefer config.json's ids.
        files = {**self._files, "generation_config.json": json.dumps(generation, indent=2)}
        for name, text in files.items():
            if name != "config.json":
                path = epath.Path(folder) / name
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(text.encode())

    def varied(self, variables: Mapping[str, Any]) -> "Chat":
        """The same model with these variables in its template, as a request's `chat_template_kwargs` ask."""
        return self._variant(json.dumps(dict(variables))) if variables else self

    def _make_variant(self, variables: str) -> "Chat":
        chat = copy.copy(self)
        chat._template = self._template.varied(json.loads(variables))
        vars(chat).pop("_headers", None)
        return chat

    def transcript(self, tools: Sequence[Tool] = ()) -> Transcript:
        """The token record for one episode."""
        return Transcript(self._template, self._codec, self.stop_ids, tools)

    def encode_text(self, text: str) -> list[int]:
        """The ids of plain text: no control tokens, and no space added in front."""
        return self._codec.encode_continuation(self._codec.escape(text))

    def decode(self, ids: Sequence[int]) -> str:
        """The text of `ids`, control tokens included."""
        return self._codec.decode(ids)

    def pieces(self, ids: Sequence[int]) -> list[str]:
        """The text of each id, for display."""
        return self._codec.pieces(ids)

    def vocabulary_hash(self) -> str:
        """Equal for two models if every id means the same token to both."""
        return hashlib.sha256(json.dumps(self._codec.vocabulary(), sort_keys=True).encode()).hexdigest()

    def hinted(self, ids: Sequence[int], text: str) -> list[int]:
        """A segment's first context with `text` at the start of its first message. Every id stays."""
        ids = list(ids)
        if not text:
            return ids
        position, spacing = self._content_start(ids)
        return ids[:position] + self.encode_text(f"{spacing}{text}\n\n") + ids[position:]

    def fitted(self, text: str, tokens: int) -> str:
        """As much of `text` as takes that many tokens as a hint, with the whitespace that joins it."""
        limit = tokens - _JOINING_TOKENS
        while text and (count := len(self.encode_text(f"{text}\n\n"))) > limit:
            text = text[: max(0, len(text) * limit // count)]
        return text

    def noted(self, ids: Sequence[int], text: str) -> list[int]:
        """A context with `text` at the end of its latest message. Every id stays."""
        ids, controls = list(ids), set(self._codec.controls.values())
        footer = self._codec.encode_continuation(self._template.footer())
        shared = len(os.path.commonprefix([footer[::-1], ids[: -len(footer) - 1 : -1]]))  # type: ignore
        # A tool's result may end in a marker of its own, as Mistral's does.
        marks = (at for at in reversed(range(len(ids))) if ids[at] in controls)
        position = len(ids) - shared if shared else next(marks, len(ids))
        return ids[:position] + self.encode_text(f"\n\n{text}") + ids[position:]

    def _content_start(self, ids: list[int]) -> tuple[int, str]:
        """Where the first content starts, and the header's whitespace that shares a token with it."""
        for header in self._headers:
            shared = len(os.path.commonprefix([header, ids[: len(header)]]))  # type: ignore
            spacing = self.decode(header[shared:])
            if not spacing.strip():
                return shared, spacing
        # Mistral lists the tools first, so the header varies. It still ends in the same token.
        opener = [index for index in self._headers[-1] if index in self._codec.controls.values()][-1:]
        return (ids.index(opener[0]) + 1 if opener and opener[0] in ids else 0), ""

    @functools.cached_property
    def _headers(self) -> list[list[int]]:
        return [self._codec.encode(header) for header in self._template.headers()]


def _read(path: epath.Path) -> str:
    return read_text(path, MAX_TOKENIZER_BYTES if path.name == "tokenizer.json" else MAX_SETTINGS_BYTES)


def _json(files: Mapping[str, str], name: str) -> dict[str, Any]:
    try:
        value = json.loads(files.get(name, "{}"))
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{name} is not valid JSON ({error}). Mend it, or download it again.") from None
    if not isinstance(value, dict):
        raise UsageError(f"{name} must hold a JSON object. Mend it, or download it again.")
    return value


def _tokenizer(files: Mapping[str, str], settings: Mapping[str, Any]) -> Tokenizer:
    if "tokenizer.json" not in files:
        raise UsageError(
            "There is no tokenizer.json. Write one with transformers: "
            "AutoTokenizer.from_pretrained(MODEL).save_pretrained(FOLDER)."
        )
    try:
        tokenizer = Tokenizer.from_str(files["tokenizer.json"])
    except Exception as error:  # The library raises nothing narrower.
        raise UsageError(f"tokenizer.json cannot be read ({error}). Download it again.") from None
    # Some folders list their later tokens only in tokenizer_config.json.
    known = tokenizer.get_added_tokens_decoder()
    added = {int(index): token for index, token in (settings.get("added_tokens_decoder") or {}).items()}
    tokenizer.add_tokens([AddedToken(**added[index]) for index in sorted(added.keys() - known.keys())])
    return tokenizer


def _templates(files: Mapping[str, str], settings: Mapping[str, Any]) -> dict[str, str]:
    found = (
        files.get("chat_template.jinja")
        or settings.get("chat_template")
        or _json(files, "chat_template.json").get("chat_template")
        or []
    )
    named = [{"name": "default", "template": found}] if isinstance(found, str) else found
    sources = {entry["name"]: entry["template"] for entry in named}
    if "default" not in sources:
        raise UsageError(
            "There is no chat template. Use an instruction-tuned model, or add a chat_template.jinja."
        )
    if _TOOL_TEMPLATE in files:
        sources["tool_use"] = files[_TOOL_TEMPLATE]
    return sources
