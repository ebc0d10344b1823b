"""Finds the move in an agent's reply."""

import re

from agent_rl.episode import Action

GIVE_UP = "give up"

_SPELLINGS = {
    "up": ("north", "↑", "⬆"),
    "down": ("south", "↓", "⬇"),
    "left": ("west", "←", "⬅"),
    "right": ("east", "→", "➡"),
}
_MOVE_OF = {word: move for move, others in _SPELLINGS.items() for word in (move, *others)}
_MOVE_OF_LETTER = {move[0]: move for move in _SPELLINGS}
_MARKED = re.compile(
    r"\\boxed\{([^}]{0,80})|<(?:answer|action|move)>([^<]{0,80})|\b(?:answer|action|move)\W{0,3}:\s*(.{0,80})"
)
_IDIOM = re.compile(r"\b(?:all right|that.s right|right (?:now|away)|(?:give|giving|line|end|set) up)\b")
_NEGATION = re.compile(r"\b(?:not|never|cannot|avoid|blocked|dont|cant)\b|n['’]t\b")


def parse_move(action: Action) -> str | None:
    """`up`, `down`, `left`, `right` or `GIVE_UP`, or None if the reply names no move or several.

    A marked answer counts first, then a last line that is only a move, then the reply as a whole.
    """
    text = "\n".join([action.text, *map(str, action.calls)]).strip().lower()
    if marked := _MARKED.findall(text):
        text = "".join(marked[-1])
    words = _words(text)
    if words in (["give", "up"], ["i", "give", "up"]):
        return GIVE_UP
    if len(words) == 1 and words[0] in _MOVE_OF_LETTER:
        return _MOVE_OF_LETTER[words[0]]
    earlier, _, last = text.rpartition("\n")
    if len(line := _words(last)) == 1 and line[0] in _MOVE_OF and not set(_words(earlier)) <= set(_MOVE_OF):
        is_list_item = re.match(r"\s*(?:\d|[-*] )", last)
        if not is_list_item:
            return _MOVE_OF[line[0]]
    moves = {_MOVE_OF[word] for word in _words(_IDIOM.sub(" ", text)) if word in _MOVE_OF}
    return moves.pop() if len(moves) == 1 and not _NEGATION.search(text) else None


def _words(text: str) -> list[str]:
    return [re.sub(r"wards?$", "", word) for word in re.findall(r"[a-z]+|[↑↓←→⬆⬇⬅➡]", text)]
