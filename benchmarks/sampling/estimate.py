"""Turns the counts into the table, and into times on paper. The four rates here are assumed, not measured."""

import collections
import dataclasses

from agent_rl.learning import speed
from agent_rl.model import Architecture
from agent_rl.planning.chips import Chip
from benchmarks.sampling.play import Decode, Prefill, Record

BANDWIDTH_SHARE, FLOPS_SHARE = 0.85, 0.5
KERNEL_SECONDS = 2.5e-6
"""What any kernel takes beside its bytes and its arithmetic. None is taken to overlap another."""
LOOP_TEST_SECONDS = 20e-6


@dataclasses.dataclass(frozen=True)
class Costs:
    """For a model whose layers all attend to the whole context."""

    chip: Chip
    arch: Architecture
    weight_bytes: int
    decode: collections.Counter
    """Of one step."""
    prefill: dict[tuple[int, int], collections.Counter]

    @property
    def key_bytes(self) -> int:
        """A token's keys and values in bfloat16."""
        return 4 * self.arch.layers * self.arch.kv_heads * self.arch.head_dim

    def streaming(self, call: Decode | Prefill) -> float:
        """The seconds for a call's bytes or its arithmetic, whichever take longer."""
        rate, peak = BANDWIDTH_SHARE * self.chip.bandwidth, FLOPS_SHARE * self.chip.flops
        if isinstance(call, Decode):
            return (call.steps * self.decode["bytes"] + call.read * self.key_bytes) / rate
        products = max(self.prefill[call[:2]]["bytes"] / rate, speed.flops(self.arch, call.size, 0) / peak)
        pairs = 4 * self.arch.layers * self.arch.heads * self.arch.head_dim * call.block * call.read
        return products + max(call.read * self.key_bytes / rate, pairs / peak)

    def starting(self, call: Decode | Prefill) -> float:
        cost, times = (self.decode, call.steps) if isinstance(call, Decode) else (self.prefill[call[:2]], 1)
        return times * (cost["kernels"] * KERNEL_SECONDS + cost["loop_tests"] * LOOP_TEST_SECONDS)


def waits(record: Record, seconds: list[float], environment: float) -> tuple[list[float], list[float]]:
    """How long the device idles for each late answer while it has rows to sample, and while it has none.

    `seconds` are what each call takes, and `environment` what each answer does.
    """
    taken = collections.defaultdict(list)
    for answer in record.answers:
        taken[answer.taken].append(answer)
    idle, now, reached = {True: [], False: []}, 0.0, []
    for calls, length in enumerate([*seconds, 0.0]):
        reached.append(now)
        for answer in taken[calls]:
            if (late := reached[answer.asked] + environment - now) > 1e-9:
                idle[answer.with_work].append(late)
                now += late
        now += length
    return idle[True], idle[False]


def figures(record: Record, costs: Costs, cache_tokens: int, environment: float) -> dict[str, float]:
    decodes, prefills = record.of(Decode), record.of(Prefill)
    _, steps, live, read, needed = map(sum, zip(*decodes, strict=True))
    padded, fewest = sum(call.rows * call.steps for call in decodes), record.fewest_keys // cache_tokens
    streaming, starting = (
        [part(call) for call in record.calls] for part in (costs.streaming, costs.starting)
    )
    host = record.host_seconds / len(record.calls)
    seconds = [one + other + host for one, other in zip(streaming, starting, strict=True)]
    busy, free = waits(record, seconds, environment)

    def limit(steps: int, keys: int) -> float:
        return (steps * costs.weight_bytes + keys * costs.key_bytes) / costs.chip.bandwidth

    return {
        "Tokens that the cache holds": cache_tokens,
        "Decode steps": steps,
        "  if the cache were always full of live rows": fewest,
        "Live rows in a decode step": round(live / steps, 1),
        "  with padding": round(padded / steps, 1),
        "  share live": round(live / padded, 3),
        "GB of cache read in a decode step": round(read * costs.key_bytes / steps / 1e9, 1),
        "  needed": round(needed * costs.key_bytes / steps / 1e9, 1),
        "  read / needed": round(read / needed, 3),
        "Tokens prefilled / new": round(sum(call.tokens for call in prefills) / record.new_tokens, 3),
        "Readings of a context in prefill, for each turn": round(
            sum(call.blocks for call in prefills) / len(record.answers), 2
        ),
        "Compiled: loop tests in a decode step": costs.decode["loop_tests"],
        "Compiled: kernels in a decode step": costs.decode["kernels"],
        "Compiled: GB moved in a decode step beside the cache": round(costs.decode["bytes"] / 1e9, 1),
        "  of weights": round(costs.weight_bytes / 1e9, 1),
        "Measured: minutes of the host's CPU": round(record.host_seconds / 60, 1),
        "Estimated: minutes for bytes and arithmetic": round(sum(streaming) / 60, 1),
        "Estimated: minutes to start kernels": round(sum(starting) / 60, 1),
        "Estimated: minutes of sampling, with the host's": round(sum(seconds) / 60, 1),
        "Bandwidth limit in minutes, for these decode steps": round(limit(steps, needed) / 60, 1),
        "  estimate / limit": round(sum(seconds) / limit(steps, needed), 2),
        "  the same for bytes and arithmetic alone": round(sum(streaming) / limit(steps, needed), 2),
        "Bandwidth limit in minutes, for the fewest steps": round(limit(fewest, record.fewest_keys) / 60, 1),
        "Estimated: waits for environments with rows to sample": len(busy),
        "  their minutes": round(sum(busy) / 60, 1),
        "Estimated: waits for environments with none": len(free),
        "  the minutes of those": round(sum(free) / 60, 1),
    }
