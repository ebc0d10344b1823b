"""Makes text from users, models and environments fit to store and to show."""

import re

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def storable(text: str) -> str:
    """`text` with `?` for each half of a surrogate pair, which no tokenizer or file accepts."""
    return text.encode(errors="replace").decode()


def printable(text: str) -> str:
    """`text` with its control characters spelled out, so that it cannot drive a terminal."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text.replace("\r\n", "\n"))


def shortened(text: str, limit: int | None) -> str:
    """`text` without its middle, in at most `limit` characters. Errors tend to be at the end."""
    if limit is None or len(text) <= limit:
        return text
    kept = limit - len(f"\n[{len(text)} characters cut]\n")
    return f"{text[: kept - kept // 2]}\n[{len(text) - kept} characters cut]\n{text[len(text) - kept // 2 :]}"
