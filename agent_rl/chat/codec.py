"""Text to ids and back, such that only a template can write a control token.

`escape` breaks each control token in a text with a noncharacter. The tokenizer looks for control
tokens first and finds none; its normalizer then removes the noncharacter, and the text is encoded
as if the control token did not exist.
"""

import functools
import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, normalizers

_BREAK = "\ufdd0"
_LITERAL_BREAK = "\ufdd0\ufdd1"
_SURROGATE = re.compile("[\ud800-\udfff]")
_MAX_CHARACTER_BYTES = 4


class Codec:
    """Takes over a tokenizer. Its special tokens, and the tags that `template` writes, are controls."""

    def __init__(self, tokenizer: Tokenizer, template: str):
        self._tokenizer = tokenizer
        self.controls: dict[str, int] = {}
        for index, token in sorted(tokenizer.get_added_tokens_decoder().items()):
            # Gemma adds runs of whitespace as tokens: those are text, although its template has them.
            if token.special or (token.content in template and token.content[0] in "<["):
                self.controls[token.content] = index
                if token.normalized:
                    tokenizer.add_tokens([_unnormalized(token)])
        steps = [
            normalizers.Replace(Regex(f"{_BREAK}(?!{_LITERAL_BREAK[1]})"), ""),
            normalizers.Replace(_LITERAL_BREAK, _BREAK),
        ]
        own = [] if tokenizer.normalizer is None else [tokenizer.normalizer]
        tokenizer.normalizer = normalizers.Sequence(steps + own)
        tokenizer.no_padding()
        tokenizer.no_truncation()

        # Grouped by first character, since some vocabularies have a thousand control tokens.
        groups = itertools.groupby(sorted(self.controls), key=lambda token: token[0])
        starts = [
            f"{re.escape(first)}(?={'|'.join(re.escape(token[1:]) for token in tokens)})"
            for first, tokens in groups
        ]
        self._control_start = re.compile("|".join(starts) or "(?!)")

        # SentencePiece adds a space at the start of a text, and drops it when decoding. A lead that
        # is cut off afterwards takes that role. This character merges with nothing.
        self._decode_lead = self.encode("a")
        self._decode_skip = len(tokenizer.decode(self._decode_lead))
        adds_space = str(tokenizer.id_to_token(self._decode_lead[0]))[0] in "▁Ġ"
        self._encode_lead = "\U0010fffd" if adds_space else ""
        self._encode_skip = len(self.encode(self._encode_lead))
        self._piece = functools.cache(lambda index: self.decode([index]))
        added = [token.content for token in tokenizer.get_added_tokens_decoder().values()]
        self._in_longer = functools.cache(lambda marker: any(marker in one != marker for one in added))

    def escape(self, value: Any) -> Any:
        """A text, or a JSON value, whose control tokens will be encoded as plain text."""
        if isinstance(value, str):
            text = _SURROGATE.sub("\ufffd", value).replace(_BREAK, _LITERAL_BREAK)
            return self._control_start.sub(lambda match: match[0] + _BREAK, text)
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.escape(item) for item in value]
        return value

    def encode(self, text: str) -> list[int]:
        """The ids of a text that starts a sequence. Control tokens count unless escaped."""
        return self._tokenizer.encode(text, add_special_tokens=False).ids

    def encode_within(self, text: str, limit: int | None) -> list[int]:
        """Like `encode`, but a text far past `limit` tokens gives only a start that is past it too."""
        if limit is not None:
            enough = 2 * limit + 64  # A cut changes the tokens beside it, so it takes a wide margin.
            size = 4 * enough
            while 2 * size < len(text):
                if len(ids := self.encode(text[:size])) > enough:
                    return ids
                size *= 2
        return self.encode(text)

    def encode_parts(
        self, text: str, marker: str, known: Mapping[str, list[int]], limit: int | None
    ) -> tuple[list[int], dict[str, list[int]]]:
        """Like `encode_within`, and the ids of each part from one `marker` to the next, to be `known` later.

        The tokenizer cuts at control tokens first, so a part with its markers is split as in the whole text.
        """
        texts, mark = text.split(marker), self.controls[marker]
        ids: list[int] = []
        parts = {}
        for number, between in enumerate(texts):
            opens, closes = number > 0, number < len(texts) - 1
            part = marker * opens + between + marker * closes
            found = known.get(part) or self.encode_within(part, limit)
            # A marker may be none here: by its own rules, or as part of a longer token. Or the part is cut.
            if (opens and found[0] != mark) or (closes and found[-1] != mark) or self._in_longer(marker):
                return self.encode_within(text, limit), {}
            ids[len(ids) - opens :] = found
            if limit is not None and len(ids) > limit:
                break
            parts[part] = found
        return ids, parts

    def encode_continuation(self, text: str) -> list[int]:
        """Like `encode`, for a text that follows other tokens: no space is put before it."""
        return self.encode(self._encode_lead + text)[self._encode_skip :]

    def decode(self, ids: Sequence[int]) -> str:
        """The text of `ids`, with control tokens and any leading space."""
        text = self._tokenizer.decode([*self._decode_lead, *ids], skip_special_tokens=False)
        return text[self._decode_skip :]

    def pieces(self, ids: Sequence[int]) -> list[str]:
        """A text for each id. A character that spans several tokens goes to the last of them."""
        pieces = list(map(self._piece, ids))
        for start in range(len(ids)) if "\ufffd" in "".join(pieces) else ():
            if not pieces[start].endswith("\ufffd"):
                continue
            for stop in range(start + 2, min(start + _MAX_CHARACTER_BYTES, len(ids)) + 1):
                text = self.decode(ids[start:stop])
                if "\ufffd" not in text:
                    pieces[start:stop] = [""] * (stop - start - 1) + [text]
                    break
        return pieces

    def vocabulary(self) -> dict[str, int]:
        return self._tokenizer.get_vocab(with_added_tokens=True)


def _unnormalized(token: AddedToken) -> AddedToken:
    return AddedToken(
        token.content, lstrip=token.lstrip, rstrip=token.rstrip, special=token.special, normalized=False
    )
