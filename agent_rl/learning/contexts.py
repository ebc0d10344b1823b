"""Scores a batch's actions under any model, in the context that they had or in another."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from agent_rl.chat import Chat
from agent_rl.episode import Episode, Message
from agent_rl.errors import UsageError
from agent_rl.learning import options, routes, scoring
from agent_rl.learning.batch import Batch
from agent_rl.learning.packing import Segment
from agent_rl.model import Model

Hint = Callable[[Episode], str | None]
Context = Callable[[Episode, int], str | Sequence[Message] | None]


def score(
    model: Model,
    batch: Batch,
    *,
    hint: Hint | None = None,
    context: Context | None = None,
    episodes: Sequence[int] | None = None,
    pack_tokens: int = 2048,
) -> np.ndarray:
    """The log-probability of each action token at the batch's temperature, and NaN where none was asked for.

    Args:
        model: One with the vocabulary of the model that acted.
        batch: Its episodes' own ids are scored, and whatever their contexts share is computed once.
        hint: From an episode to text that goes before its prompt.
        context: From an episode and the number of a turn, to what that turn alone is shown. Text joins its
            latest message. A list of messages replaces the conversation. None leaves the turn unscored.
        episodes: Places in `batch.episodes`; by default `batch.counted`.
        pack_tokens: Tokens in a device's micro-batch.
    """
    model.check_alive()
    indices, arch = batch.counted if episodes is None else episodes, model.architecture
    if batch.options:
        if hint or context:
            raise UsageError("A decision has one prompt, so it takes no hint and no context.")
        logp = score_options(model, batch, indices, pack_tokens)
        return logp[np.arange(batch.length), batch.options.chosen]

    def opening(episode: Episode, ids: list[int]) -> list[int]:
        return model.chat.hinted(ids, text) if hint and (text := hint(episode)) else ids

    if context:
        segments = [part for at in indices for part in _by_turn(batch, at, model.chat, opening, context)]
    else:
        segments = routes.replayed(batch.segments(indices, opening), batch.episodes, model)
    if (longest := max((len(segment.ids) for segment in segments), default=0)) > arch.context:
        raise UsageError(f"{longest} tokens are more than the model's context of {arch.context}.")
    if any(segment.ids.max() >= arch.vocab_size for segment in segments):
        raise UsageError("The batch has ids that the model lacks. Use one of the acting model's family.")
    logp = scoring.score_segments(model, segments, batch.length, batch.temperature, pack_tokens)
    for segment in segments:  # A model that has diverged must not pass for one that was not asked.
        np.nan_to_num(logp[segment.origin :][: len(segment.actions)], False, np.inf, np.inf, -np.inf)
    return logp


def score_options(model: Model, batch: Batch, indices: Sequence[int], pack_tokens: int) -> np.ndarray:
    """A row for each of a batch's decisions, with the log-probability of each letter."""
    assert batch.options
    letters, counts = batch.options.letters, batch.options.counts
    return options.score(model, batch.segments(indices), letters, counts, batch.temperature, pack_tokens)


def _by_turn(batch: Batch, index: int, chat: Chat, opening: Callable, context: Context) -> Iterator[Segment]:
    """Each turn branches off the plain history, which packing then holds once."""
    episode, history = batch.episodes[index], list[int]()
    for number, (turn, span) in enumerate(batch.turns([index])):
        history = opening(episode, turn.context) if turn.starts_segment else history + turn.context
        if turn.tokens and (shown := context(episode, number)) is not None:
            if isinstance(shown, str):
                ids = chat.noted(history, shown) if shown else history
            elif isinstance(shown, list | tuple):
                ids = opening(episode, chat.transcript(episode.tools).prompt(shown)[0])
            else:
                raise UsageError(f"A turn's context is text, a list of messages or None, not {shown!r:.80}.")
            yield Segment(
                np.array(ids + turn.tokens, np.int32), len(ids) + np.arange(len(turn.tokens)), span.start
            )
        history = history + turn.tokens
