"""A plan in words: its memory, its episodes, its arithmetic, and what to change."""

import math
from collections.abc import Iterator

from agent_rl.learning import packing, speed
from agent_rl.model import Architecture
from agent_rl.model.kinds import DeltaNet
from agent_rl.model.sharding import tensor_sizes
from agent_rl.planning.plan import SAMPLING, UPDATE, WORKING, Plan
from agent_rl.planning.topology import GIB
from agent_rl.sampling.states import STATES_PER_EPISODE


def lines(plan: Plan, topology: str) -> Iterator[str]:
    config, mesh = plan.config, plan.student.mesh
    axes = ", ".join(f"{axis}={size}" for axis, size in mesh.shape.items())
    trained = f"LoRA of rank {config.model.lora_rank}" if config.model.lora_rank else "all weights"
    attention = "splash" if plan.fused else "plain"
    yield f"{config.method} of {config.model.name} ({trained}) on {topology} ({axes})"
    yield f"Rows of {plan.row_tokens:,} tokens in {plan.student.dtype}, with {attention} attention"
    if plan.chip.estimated:
        yield "Working memory is an estimate, from the CPU's compiler. Confirm it with train --check."
    yield from ("", *_memory(plan), "", _episodes(plan), *_arithmetic(plan), "")
    if not plan.overflowing:
        yield f"It fits, with {(plan.capacity - max(map(plan.peak, plan.phases))) / GIB:.2f} GiB to spare."
        return
    worst = max(plan.overflowing, key=plan.peak)
    excess = f"{'' if WORKING in worst.parts else 'at least '}{(plan.peak(worst) - plan.capacity) / GIB:.2f}"
    yield f"It does not fit: the {worst.name} needs {excess} GiB more on each chip. Try one or more of these:"
    yield from (f"  {cure}" for cure in _cures(plan))


def _memory(plan: Plan) -> Iterator[str]:
    def row(name: str, size: int) -> str:
        return f"{name:<26}{size / GIB:>8.2f}"

    yield "GiB on each chip"
    yield row("held throughout", sum(plan.held.values()))
    yield from (row(f"  {name}", size) for name, size in plan.held.items())
    for phase in plan.phases:
        yield row(phase.name, plan.peak(phase)) + f" of {plan.capacity / GIB:.2f}, with what is held"
        yield from (row(f"  {name}", size) for name, size in phase.parts.items())
        if WORKING not in phase.parts:
            yield f"  {WORKING}: not compiled, since the arrays alone overflow"


def episodes_at_once(plan: Plan) -> int:
    """How many play at once on the whole slice if each reaches the token cap and shares nothing."""
    sampler, hosts = plan.sampler, plan.student.mesh.size // plan.sampler.mesh.size
    each = sampler.cache_tokens // sampler.max_tokens
    if sampler.state_count:
        each = min(each, sampler.state_count // STATES_PER_EPISODE)
    return hosts * min(sampler.concurrency, sampler.replicas * each)


def _episodes(plan: Plan) -> str:
    sampler, rollout = plan.sampler, plan.config.rollout
    replicas = plan.student.mesh.size // sampler.mesh.shape["tensor"]
    states = f" and {sampler.state_count:,} states" if sampler.state_count else ""
    return (
        f"Episodes at once: {episodes_at_once(plan)} of {sampler.max_tokens:,} tokens, and more if shorter; "
        f"a step has {rollout.tasks * rollout.group_size}.\n"
        f"Cache: {sampler.cache_tokens:,} tokens{states} in each of {replicas} sampler replica(s)."
    )


def forward_flops(arch: Architecture, tokens: int) -> int:
    """A forward pass over one episode, with attention and with logits for every token."""
    total = speed.flops(arch, tokens, tokens)
    for window, kind in zip(arch.windows, arch.kinds, strict=True):
        if isinstance(mixer := kind.mixer, DeltaNet):  # To erase, to write and to read.
            total += 6 * mixer.value_heads * mixer.key_dim * mixer.value_dim * tokens
        else:
            reach = min(window, tokens)
            total += 4 * arch.heads * mixer.head_dim * (reach * (reach + 1) // 2 + (tokens - reach) * reach)
    return total


def _arithmetic(plan: Plan) -> Iterator[str]:
    config, rollout = plan.config, plan.config.rollout
    student, teacher = (
        forward_flops(model.architecture, rollout.max_tokens)
        for model in (plan.student, plan.teacher or plan.student)
    )
    parts = {
        "sampling": (teacher if config.teacher.acts else student) * (not plan.method.supervised),
        "scoring": teacher * plan.method.has_teacher + student * ("reference" in plan.method.snapshots),
        "update": student * (2 if config.model.lora_rank else 3) * config.optimizer.epochs,
    }
    episodes = config.sft.batch_size if plan.method.supervised else rollout.tasks * rollout.group_size
    total = episodes * sum(parts.values())
    seconds = total / (plan.chip.flops * plan.student.mesh.size)
    shares = ", ".join(f"{name} {episodes * flops:.2e}" for name, flops in parts.items() if flops)
    yield f"FLOPs of a step whose episodes all reach the token cap: {total:.2e} ({shares})."
    yield f"At the chips' peak rate, which no run reaches, that takes {seconds:,.1f} s."


def _cures(plan: Plan) -> list[str]:
    config, mesh, arch = plan.config, plan.student.mesh, plan.student.architecture
    names = {phase.name for phase in plan.overflowing}
    sampling, learning = any(name.endswith(SAMPLING) for name in names), UPDATE in names
    tensor = math.gcd(*tensor_sizes(arch).values(), plan.sampler.mesh.size)
    fewer = config.optimizer.pack_tokens // 2
    cures = {
        "--config.rollout.cache_tokens=none, which fits the cache to the free memory": (
            sampling and config.rollout.cache_tokens is not None
        ),
        "--config.model.dtype=bfloat16": plan.student.dtype == "float32",
        "--config.model.remat=full, which keeps the least for the backward pass": (
            learning and config.model.remat != "full"
        ),
        f"--config.optimizer.pack_tokens={fewer}, for shorter rows": (
            fewer >= 64 and packing.buckets(fewer, config.rollout.max_tokens)[-1] < plan.row_tokens
        ),
        f"--config.mesh.tensor={tensor}, which splits activations, the sampling copy and the cache": (
            mesh.shape["tensor"] < tensor
        ),
        "--config.mesh.data=1 --config.mesh.fsdp=-1, which splits the weights over all chips": (
            mesh.shape["data"] > 1
        ),
        "--config.model.lora_rank=32, which needs almost no optimiser state or gradient": (
            not config.model.lora_rank
        ),
        "--config.skills.writer=endpoint, which moves the skill writer to a server": "skill writer"
        in plan.held,
        "--config.grpo.kl=0, which needs no reference": "reference snapshot" in plan.held,
        "--config.teacher.sync_every=1, which needs no copy for the teacher": "teacher snapshot" in plan.held,
        f"--config.rollout.max_tokens={config.rollout.max_tokens // 2}, with pack_tokens no higher": (
            config.rollout.max_tokens // 2 > config.rollout.max_reply_tokens
        ),
        "a slice with more chips, or larger ones": True,
    }
    return [cure for cure, applies in cures.items() if applies]
