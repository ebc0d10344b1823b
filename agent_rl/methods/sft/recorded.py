"""Reads the episodes of `sft.data`, and counts what will not be taught."""

import collections
import dataclasses
import itertools
import json
import logging

from agent_rl.chat import Chat
from agent_rl.config import Config
from agent_rl.data import datasets
from agent_rl.episode import Episode
from agent_rl.errors import UsageError
from agent_rl.methods.skill_sd import builtin
from agent_rl.rollout.environments import Environments
from agent_rl.rollout.recorded import MALFORMED, UNFINISHED, replies_of, why_masked
from agent_rl.text import printable, storable

MAX_EPISODES = 1_000_000
_NAMED_FAULTS = 5
_log = logging.getLogger(__name__)


@dataclasses.dataclass
class Tally:
    """What became of some episodes. The counters go by cause."""

    episodes: int = 0
    faults: list[str] = dataclasses.field(default_factory=list)
    """The file, line and cause of each record that is no episode."""
    skipped: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    masked: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    first: dict[str, str] = dataclasses.field(default_factory=dict)
    """The task in which a cause was first met."""

    def admits(self, episode: Episode, error_free: bool) -> bool:
        """Counts an episode, and says whether it has anything to teach."""
        self.episodes += 1
        causes = [why_masked(episode.messages[index]) for index in replies_of(episode)]
        if episode.failed:
            return self._skip(episode, "its environment or policy broke")
        if error_free and not builtin.is_error_free(episode):
            return self._skip(episode, "it met an error, and sft.error_free is set")
        for cause in filter(None, causes):
            self.masked[cause] += 1
            self.first.setdefault(cause, episode.task.id)
        if all(causes):
            return self._skip(episode, "all its replies are masked" if causes else "it has no reply")
        return True

    def warn_of_masks(self) -> None:
        """A weight of 0 is the user's own wish, so it needs no warning."""
        for cause, count in self.masked.items():
            if cause in (MALFORMED, UNFINISHED):
                _log.warning(
                    "A reply is not taught if %s. That masks %d, the first in %r. See agent-rl preview.",
                    *(cause, count, self.first[cause]),
                )

    def _skip(self, episode: Episode, cause: str) -> bool:
        self.skipped[cause] += 1
        self.first.setdefault(cause, episode.task.id)
        return False


def has_targets(episode: Episode) -> bool:
    return not episode.failed and any(turn.tokens for turn in episode.turns)


def lost_thoughts(episode: Episode, chat: Chat) -> int:
    """How many targets of a tokenised episode have reasoning for which the template has no place."""
    pairs = zip(replies_of(episode), episode.turns, strict=True)
    thoughtful = [turn for at, turn in pairs if episode.messages[at].get("reasoning_content")]
    return sum(not chat.transcript().reply(turn.tokens).reasoning for turn in thoughtful if turn.tokens)


def read_recorded(config: Config, envs: Environments) -> list[Episode]:
    """The episodes of `sft.data`. Without that there are none, and the environment must have an expert."""
    episodes, tally = read_tallied(config, envs)
    if tally.faults:
        named = printable("; ".join(tally.faults[:_NAMED_FAULTS]))
        _log.warning("Skipped %d bad lines of sft.data: %s", len(tally.faults), named)
    tally.warn_of_masks()
    return episodes


def read_tallied(config: Config, envs: Environments) -> tuple[list[Episode], Tally]:
    data, tally = config.sft.data, Tally()
    if not data:
        if config.method == "sft" and config.steps and not envs.has_expert():
            raise UsageError(
                "The method sft needs episodes, and the environment has no expert() method. Name a file in "
                "sft.data, such as one from agent-rl collect."
            )
        return [], tally
    read = list(
        itertools.islice(datasets.read(data, tally.faults.append, config.sft.format), MAX_EPISODES + 1)
    )
    if len(read) > MAX_EPISODES:
        raise UsageError(f"{data} has more than {MAX_EPISODES:,} episodes. Use a part of it.")
    held_out = {(task.id, str(task.data)) for split in ("validation", "test") for task in envs.tasks[split]}
    if seen := next((e.task for e in read if (e.task.id, str(e.task.data)) in held_out), None):
        raise UsageError(f"{data} holds the held-out task {seen.id!r}. Train on training tasks only.")
    mended = (_learnable(episode, tally) for episode in read)
    episodes = [episode for episode in mended if tally.admits(episode, config.sft.error_free)]
    if not episodes:
        counts = [f"Skipped, as {cause}: {count}." for cause, count in tally.skipped.items()]
        counts += [f"Masked, as {cause}: {count}." for cause, count in tally.masked.items()]
        counts += [f"The first bad line is {printable(fault)}." for fault in tally.faults[:1]]
        raise UsageError(f"{data} has no episode with an assistant's reply to learn from. {' '.join(counts)}")
    return episodes, tally


def _learnable(episode: Episode, tally: Tally) -> Episode:
    """Mends two things that real logs have and that no template or tokenizer takes."""
    replies = sum(message["role"] == "assistant" for message in episode.messages)
    if episode.turns and len(episode.turns) == replies and episode.messages[0]["role"] == "assistant":
        episode = dataclasses.replace(episode, turns=episode.turns[1:])  # A greeting answers nothing.
        tally.masked["it opens its conversation"] += 1
    text = json.dumps([episode.messages, episode.tools], ensure_ascii=False)
    if text != (mended := storable(text)):  # A log cut by characters can hold half of a surrogate pair.
        messages, tools = json.loads(mended)
        episode = dataclasses.replace(episode, messages=messages, tools=tools)
    return episode
