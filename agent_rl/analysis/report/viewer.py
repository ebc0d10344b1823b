"""Picks the episodes that the report shows, and prepares them for `viewer.js`."""

import bisect
import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from agent_rl.analysis.loops import Loops, find_loops, find_text_loop
from agent_rl.data.runs import EpisodeFile, StoredRun, episode_files, number
from agent_rl.episode import Action, Episode, Message, Turn
from agent_rl.text import shortened

MAX_BYTES = 4_000_000
MAX_EPISODES_PER_BATCH = 48
MAX_EPISODES_READ = 2000
MAX_RUNS = 12
MAX_MESSAGES = 200
MAX_CHARACTERS = 4000
MAX_TOKENS = 1500


def sample_episodes(arms: Mapping[str, Sequence[StoredRun]]) -> list[dict[str, Any]]:
    """A sample of the batches that show most: each stage's last evaluation and last training step."""
    by_seed = itertools.zip_longest(*([(name, run) for run in runs] for name, runs in arms.items()))
    runs = list(filter(None, itertools.chain(*by_seed)))[: max(MAX_RUNS, len(arms))]
    batches = [(name, run, batch) for name, run in runs for batch in _telling_batches(run)]
    samples, room = [], MAX_BYTES
    for index, (name, run, batch) in enumerate(batches):
        episodes = list(itertools.islice(run.episodes(batch), MAX_EPISODES_READ))
        shown: list[dict[str, Any]] = []
        floor = room - room // (len(batches) - index)
        for temperature, episode, loops in itertools.islice(_varied(episodes), MAX_EPISODES_PER_BATCH):
            view = _episode(episode, temperature, loops)
            size = len(json.dumps(view, separators=(",", ":")))
            if size <= room - floor or (not shown and size <= room):
                shown.append(view)
                room -= size
        if shown:
            label = f"{batch.stage}, {batch.split}, step {batch.step}"
            samples.append(
                {"run": f"{name}, seed {run.seed}", "batch": label, "read": len(episodes), "episodes": shown}
            )
    return samples


def _telling_batches(run: StoredRun) -> list[EpisodeFile]:
    """Newest first."""
    last = {(batch.stage, batch.split): batch for batch in episode_files(run.folder)}
    kept = [b for b in last.values() if b.split != "validation" or (b.stage, "test") not in last]
    stages = list(dict.fromkeys(batch.stage for batch in kept))
    return sorted(kept, key=lambda batch: (-stages.index(batch.stage), batch.split != "train"))


def _varied(
    episodes: Sequence[tuple[float | None, Episode]],
) -> Iterator[tuple[float | None, Episode, Loops]]:
    """The episodes in an order that takes each kind in turn, so that a short sample has the rare ones too."""
    kinds: dict[tuple[object, ...], list[tuple[float | None, Episode, Loops]]] = {}
    for temperature, episode in sorted(episodes, key=lambda pair: pair[1].sibling):
        loops = find_loops(episode.messages)
        graded = any(turn.teacher_gaps for turn in episode.turns)
        kind = (temperature, episode.success, episode.failed, loops.looped, loops.cycled, loops.text_looped)
        kinds.setdefault((*kind, graded), []).append((temperature, episode, loops))
    return filter(None, itertools.chain(*itertools.zip_longest(*kinds.values())))


def _episode(episode: Episode, temperature: float | None, loops: Loops) -> dict[str, Any]:
    replies = [i for i, message in enumerate(episode.messages) if message["role"] == "assistant"]
    turns = dict(zip(reversed(replies), reversed(episode.turns), strict=False))
    messages = [_message(message, turns.get(i)) for i, message in enumerate(episode.messages[:MAX_MESSAGES])]
    kinds = {"call loop": loops.looped, "cycle": loops.cycled, "text loop": loops.text_looped}
    return {
        "task": clip(episode.task.id, 200),
        "sibling": episode.sibling,
        "temperature": temperature,
        "outcome": "error" if episode.failed else "solved" if episode.success else "failed",
        "end": episode.end.replace("_", " "),
        "turns": len(episode.turns),
        "reward": number(episode.reward),
        "completion": number(episode.completion),
        "advantage": number(episode.advantage),
        "error": clip(episode.error),
        "teacher_text": clip(episode.teacher_text),
        "graded": any(turn.teacher_gaps for turn in episode.turns),
        "loops": [kind for kind, found in kinds.items() if found],
        "folds": [[span.fold, span.stop, span.repeats, len(span.actions)] for span in loops.spans],
        "messages": messages,
        "omitted": len(episode.messages) - len(messages),
    }


def _message(message: Message, turn: Turn | None) -> dict[str, Any]:
    """The text in `pieces`: tokens with their `gaps` if a teacher graded them. `fold` is a range of them."""
    if message["role"] != "assistant":
        return {"role": message["role"], "pieces": [clip(message.get("content"))]}
    view: dict[str, Any] = {"role": "assistant"}
    if turn and turn.actor in ("executor", "script"):
        view["actor"] = turn.actor
    if turn and turn.pieces and len(turn.pieces) == len(turn.teacher_gaps):
        pieces = turn.pieces[:MAX_TOKENS]
        view["gaps"] = [number(gap) and round(gap, 3) for gap in turn.teacher_gaps[:MAX_TOKENS]]
        if len(turn.pieces) > MAX_TOKENS:
            pieces.append(f"\n[{len(turn.pieces) - MAX_TOKENS:,} more tokens]")
    else:
        action = Action.from_message(message)
        reasoning = action.reasoning and f"<think>{action.reasoning}</think>"
        pieces = [clip("\n".join(filter(None, [reasoning, action.text, *map(str, action.calls)])))]
    text = "".join(pieces)
    if loop := find_text_loop(text):
        cuts = (loop.start + loop.period, loop.stop)
        if "gaps" in view:
            ends = list(itertools.accumulate(map(len, pieces)))
            first, last = bisect.bisect_left(ends, cuts[0]) + 1, bisect.bisect_right(ends, cuts[1])
        else:
            pieces, first, last = [text[: cuts[0]], text[cuts[0] : cuts[1]], text[cuts[1] :]], 1, 2
        if first < last:
            view["fold"] = [first, last, (loop.stop - loop.start) // loop.period]
    return {**view, "pieces": pieces}


def clip(value: object, limit: int = MAX_CHARACTERS) -> str:
    """The value as text, without its middle if it is long."""
    return shortened("" if value is None else str(value), limit)
