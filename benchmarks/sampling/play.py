"""Plays a workload through the real scheduler and engine, and records the device calls in their place."""

import concurrent.futures
import dataclasses
import time
from typing import NamedTuple

import jax
import numpy as np

from agent_rl.model import NO_WINDOW
from agent_rl.rollout import scheduler
from agent_rl.sampling import Engine, Request
from agent_rl.sampling.tables import NOWHERE


@dataclasses.dataclass(frozen=True)
class Workload:
    """Episodes that grow until they reach a length of their own. Ranges are drawn from evenly."""

    episodes: int = 128
    group_size: int = 8
    prompt: int = 800
    replies: tuple[int, int] = (100, 300)
    observation: int = 120
    lengths: tuple[int, int] = (8000, 16000)
    max_reply_tokens: int = 512
    max_tokens: int = 16384
    max_turns: int = 64
    seed: int = 0


class Decode(NamedTuple):
    """A decode call. Each count is summed over its steps, and keys are those of one layer."""

    rows: int
    steps: int
    live: int
    read: int
    needed: int
    """Each distinct key that a live row attends to, once."""


class Prefill(NamedTuple):
    size: int
    block: int
    tokens: int
    blocks: int
    read: int
    """Keys, once for each block."""


class Answer(NamedTuple):
    """An environment's step, timed by the number of device calls before it was asked for and taken."""

    asked: int
    taken: int
    with_work: bool


@dataclasses.dataclass
class Record:
    calls: list[Decode | Prefill] = dataclasses.field(default_factory=list)
    answers: list[Answer] = dataclasses.field(default_factory=list)
    new_tokens: int = 0
    """Prompts and observations, with a group's prompt counted once."""
    fewest_keys: int = 0
    """The keys that decoding needs if siblings are always sampled together."""
    host_seconds: float = 0.0
    """The CPU time of the scheduler and the engine."""

    def of(self, kind: type) -> list:
        return [call for call in self.calls if isinstance(call, kind)]


@jax.jit(static_argnames="size")
def _pages_read(reader, positions, size):
    """Over all steps, as the kernels bound their loops."""
    places = jax.vmap(lambda now: reader.places(now[None], size, [NO_WINDOW]))(positions)
    return (places.end - places.begin[..., 0]).sum()


class DryEngine(Engine):
    """An accelerator's engine with one replica. A reply is random ids, as many as its request's seed says."""

    _on_cpu = _decoding = False

    def play(self, workload: Workload, delay: int) -> Record:
        self._workload, self._record, self._counting = workload, Record(), 0.0
        self._forget()
        plays, start = [self._episode(number) for number in range(workload.episodes)], time.thread_time()
        scheduler.run(plays, self.advance, self.concurrency, delay)
        self._record.host_seconds = time.thread_time() - start - self._counting
        return self._record

    def _episode(self, number):
        work, record, group = self._workload, self._record, number // self._workload.group_size
        ids = self._random_ids((work.seed, 0, group), work.prompt)
        random = np.random.default_rng((work.seed, 1, number))
        length = random.integers(*work.lengths)
        record.new_tokens += work.prompt * (number % work.group_size == 0)
        for later in reversed(range(work.max_turns)):
            room, seed = min(work.max_reply_tokens, work.max_tokens - len(ids)), int(random.integers(2**31))
            reply = (yield self.submit(Request(number, ids, room, 1.0, seed, group, later_turns=later))).ids
            own = len(ids) - work.prompt + work.prompt / work.group_size
            record.fewest_keys += round(len(reply) * (own + (len(reply) - 1) / 2))
            ids = ids + reply + self._random_ids(seed, work.observation)
            asked, answered = len(record.calls), concurrent.futures.Future()
            answered.set_result(None)
            yield answered
            record.answers.append(Answer(asked, len(record.calls) + self._decoding, any(self._running)))
            if len(ids) >= length or not later:
                break
            record.new_tokens += work.observation
        self.release(number)

    def _random_ids(self, seed, count):
        return (
            np.random.default_rng(seed)
            .integers(max(self.stop_ids) + 1, self.arch.vocab_size, size=count)
            .tolist()
        )

    def _run_prefill(self, chunk):
        start = time.thread_time()
        read = int(_pages_read(chunk.reader, chunk.positions, self.page_size)) * self.page_size
        block, tokens = chunk.reader.blocks.tokens.shape[-1], int(chunk.states[..., 2].sum())
        blocks = np.count_nonzero(chunk.states[..., 2])
        self._record.calls.append(Prefill(chunk.tokens.size, block, tokens, int(blocks), read))
        self._counting += time.thread_time() - start

    def _run_decode(self, rows, enough, meanwhile):
        self._decoding = True  # The device needs an answer that is taken now only when this call ends.
        meanwhile(lambda: False)
        self._decoding = False
        start, (shortest, longest), (running,) = time.thread_time(), self._workload.replies, self._running
        left, groups = np.zeros((2, rows.token.size), int)
        for index, (request, _, row) in enumerate(running):
            left[index] = shortest + request.seed % (longest - shortest + 1) - len(row.logprobs)
            groups[index] = request.group
        steps = np.arange(rows.slots.shape[-1])[:, None]
        live = steps < np.minimum(left, rows.budget[0])
        live &= live.sum(axis=1, keepdims=True) > enough
        drawn = (
            max(self.stop_ids) + 1 + (rows.uniforms[0, ..., 0].T * (self.arch.vocab_size // 2)).astype(int)
        )
        tokens = np.where(live, np.where(steps + 1 == left, self.stop_ids[0], drawn), -1).T[None]

        positions = np.where(live, rows.position + steps, NOWHERE)
        read = sum(int(_pages_read(reader, positions, self.page_size)) for reader in (rows.shared, rows.own))
        repeated = sum(np.maximum(0, live[:, groups == group].sum(axis=1) - 1).sum() for group in set(groups))
        needed = (positions + 1).sum() - repeated * (self._workload.prompt - 1)
        counts = (len(left), live.any(axis=1).sum(), live.sum(), read * self.page_size, needed)
        self._record.calls.append(Decode(*map(int, counts)))
        self._counting += time.thread_time() - start
        return tokens, np.zeros(tokens.shape, np.float32), None
