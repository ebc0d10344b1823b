"""Scores a batch's actions under any model, in the context that they had or in another."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence

import jax.numpy as jnp
import numpy as np

from agent_rl.chat import Chat
from agent_rl.episode import Episode, Message
from agent_rl.errors import UsageError, unknown
from agent_rl.learning import options, routes, scoring
from agent_rl.learning.batch import Batch
from agent_rl.learning.divergences import KINDS, Form, Teacher
from agent_rl.learning.packing import Segment
from agent_rl.model import Model, output_embedding

Hint = Callable[[Episode], str | None]
Context = Callable[[Episode, int], str | list[Message] | tuple[str, list[Message]] | None]


def score(
    model: Model,
    batch: Batch,
    *,
    hint: Hint | None = None,
    context: Context | None = None,
    episodes: Sequence[int] | None = None,
    pack_tokens: int = 2048,
) -> np.ndarray:
    """Returns the model's log-probability of each action token, at the batch's temperature.

    Tokens that were not scored get NaN.

    Args:
        model: Any model with the vocabulary of the model that acted.
        batch: The episodes whose sampled tokens are scored. Shared context is computed only once.
        hint: A function from an episode to text that is put before its prompt.
        context: A function from an episode and a turn's number to what the model sees for that turn alone.
            Text is added to the latest message. A list of messages replaces the conversation. A pair of text
            and such a list also puts the text before the messages. None leaves the turn unscored.
        episodes: The indices in `batch.episodes` to score. The default is `batch.counted`.
        pack_tokens: Tokens in one device's micro-batch.
    """
    return _score(model, batch, hint, context, episodes, pack_tokens)


def teach(
    model: Model,
    batch: Batch,
    divergence: str = "forward_kl",
    *,
    top_k: int | None = None,
    hint: Hint | None = None,
    context: Context | None = None,
    episodes: Sequence[int] | None = None,
    pack_tokens: int = 2048,
) -> Batch:
    """Returns the batch with this model's scores in `teacher_logp`, prepared for an exact divergence.

    A loss on that batch gets `Tokens.divergence`, which is summed over the whole vocabulary. `divergence` is
    `forward_kl`, `reverse_kl` or `js`. With `top_k`, all tokens outside the teacher's `top_k` likeliest are
    pooled into one. The other arguments are those of `score`.
    """
    if divergence not in KINDS:
        raise unknown("divergence", divergence, KINDS)
    if batch.options or (top_k is not None and top_k < 1):
        raise UsageError("An exact divergence needs a batch of text, and a top_k of 1 or more.")
    arch = model.architecture
    states = np.zeros((batch.length, arch.width), jnp.dtype(model.dtype))
    logp = _score(model, batch, hint, context, episodes, pack_tokens, states)
    embedding = output_embedding(model.variables, arch).astype(model.dtype)
    embedding = jnp.copy(embedding) if model.changing else embedding  # The first update would take it over.
    teacher = Teacher(states, embedding, Form(divergence, top_k, arch.logit_cap))
    return dataclasses.replace(batch.replace(teacher_logp=logp), teacher=teacher)


def _score(
    model: Model,
    batch: Batch,
    hint: Hint | None,
    context: Context | None,
    episodes: Sequence[int] | None,
    pack_tokens: int,
    states: np.ndarray | None = None,
) -> np.ndarray:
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
    logp = scoring.score_segments(model, segments, batch.length, batch.temperature, pack_tokens, states)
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
                text, messages = shown if isinstance(shown, tuple) else ("", shown)
                ids = opening(episode, chat.hinted(chat.transcript(episode.tools).prompt(messages)[0], text))
            else:
                raise UsageError(f"A turn's context is text, a list of messages or None, not {shown!r:.80}.")
            yield Segment(
                np.array(ids + turn.tokens, np.int32), len(ids) + np.arange(len(turn.tokens)), span.start
            )
        history = history + turn.tokens
