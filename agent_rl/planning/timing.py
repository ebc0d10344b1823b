"""A step's time on paper: its arithmetic and the bytes that decoding reads, at the chips' peak rates."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from agent_rl.config import RolloutConfig
from agent_rl.learning import speed
from agent_rl.model import Architecture
from agent_rl.model.kinds import DeltaNet
from agent_rl.planning.plan import Plan
from agent_rl.sampling import Engine
from agent_rl.sampling.states import STATES_PER_EPISODE


class Part(NamedTuple):
    flops: float
    read: float
    """Bytes."""
    seconds: float


def estimate(plan: Plan) -> dict[str, Part]:
    """For a step whose episodes all reach the token cap and share nothing."""
    config, rollout, method = plan.config, plan.config.rollout, plan.method
    models = (plan.student, plan.teacher or plan.student)
    student, teacher = (forward_flops(model.architecture, rollout.max_tokens) for model in models)
    episodes = config.sft.batch_size if method.supervised else rollout.tasks * rollout.group_size
    several = not method.supervised and config.optimizer.minibatches * config.optimizer.epochs > 1
    passes = (2 if config.model.lora_rank else 3) + (config.model.remat == "full")
    flops = {
        "sampling": (teacher if config.teacher.acts else student) * (not method.supervised),
        "scoring": teacher * method.has_teacher + student * (several + ("reference" in method.snapshots)),
        "update": student * passes * config.optimizer.epochs,
    }
    read = dict.fromkeys(flops, 0.0)
    if plan.sampler and not method.supervised:
        actor, sampled = models[config.teacher.acts], sampled_tokens(rollout)
        size = jnp.dtype(actor.dtype).itemsize
        weights = size * sum(leaf.size for leaf in jax.tree.leaves(actor.variables))
        replicas = plan.hosts * plan.sampler.replicas
        waves = -(-episodes // max(1, episodes_at_once(plan, plan.sampler)))
        cache = context_bytes(actor.architecture, rollout.max_tokens, size) / rollout.max_tokens
        read["sampling"] = sampled * (waves * replicas * weights + episodes * cache)

    def part(name: str) -> Part:
        apart = plan.hosts * rollout.devices * (name == "sampling")
        seconds = max(episodes * flops[name] / plan.chip.flops, read[name] / plan.chip.bandwidth)
        return Part(episodes * flops[name], read[name], seconds / (apart or plan.student.mesh.size))

    return {name: part(name) for name in flops if flops[name]}


def sampled_tokens(rollout: RolloutConfig) -> int:
    """The most that an episode can have."""
    return min(rollout.max_tokens, rollout.max_turns * rollout.max_reply_tokens)


def episodes_at_once(plan: Plan, sampler: Engine) -> int:
    """How many play at once on the whole slice if each reaches the token cap and shares nothing."""
    each = sampler.cache_tokens // sampler.max_tokens
    if sampler.state_count:
        each = min(each, sampler.state_count // STATES_PER_EPISODE)
    return plan.hosts * min(sampler.concurrency, sampler.replicas * each)


def forward_flops(arch: Architecture, tokens: int) -> int:
    """A forward pass over one episode, with attention and with logits for every token."""
    total = speed.flops(arch, tokens, tokens)
    for window, kind in zip(arch.windows, arch.kinds, strict=True):
        if isinstance(mixer := kind.mixer, DeltaNet):  # To erase, to write and to read.
            total += 6 * mixer.value_heads * mixer.key_dim * mixer.value_dim * tokens
        else:
            total += 4 * arch.heads * mixer.head_dim * _pairs(tokens, window)
    return total


def context_bytes(arch: Architecture, tokens: int, itemsize: int) -> int:
    """What decoding all `tokens` of one episode reads from the cache."""
    total = 0
    for window, kind in zip(arch.windows, arch.kinds, strict=True):
        if isinstance(mixer := kind.mixer, DeltaNet):  # Its float32 state is read and written.
            total += 8 * mixer.value_heads * mixer.key_dim * mixer.value_dim * tokens
        else:
            total += 2 * itemsize * mixer.kv_heads * mixer.head_dim * _pairs(tokens, window)
    return total


def _pairs(tokens: int, window: int) -> int:
    """Of a query and a key that it sees."""
    reach = min(window, tokens)
    return reach * (reach + 1) // 2 + (tokens - reach) * reach
