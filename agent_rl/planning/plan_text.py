"""A plan in words: its memory, its episodes, its time, and what to change."""

import math
from collections.abc import Iterator

from agent_rl.learning import packing
from agent_rl.model.sharding import tensor_sizes
from agent_rl.planning import gpus, timing
from agent_rl.planning.chips import GIB
from agent_rl.planning.plan import SAMPLING, UPDATE, WORKING, Plan
from agent_rl.sampling import Engine


def lines(plan: Plan, topology: str) -> Iterator[str]:
    config, mesh = plan.config, plan.student.mesh
    axes = ", ".join(f"{axis}={size}" for axis, size in mesh.shape.items())
    trained = f"LoRA of rank {config.model.lora_rank}" if config.model.lora_rank else "all weights"
    yield f"{config.method} of {config.model.name} ({trained}) on {topology} ({axes})"
    yield f"Rows of {plan.row_tokens:,} tokens in {plan.student.dtype}, with {plan.attention} attention"
    if plan.chip.gpu:
        share = plan.capacity / plan.chip.memory
        yield f"A run takes {share:.0%} of each card; XLA_CLIENT_MEM_FRACTION sets that."
    if any(gpus.STAND_IN in hlo for phase in plan.phases for hlo in phase.hlo.values()):
        yield (
            "cuDNN cannot be compiled without a GPU. An empty call with the same operands and results stood "
            "in for its attention, so its workspace is left out."
        )
    yield from ("", *_memory(plan), "")
    if plan.sampler:
        yield _episodes(plan, plan.sampler)
    if not config.decides:  # Its cost depends on how often the chooser defers.
        yield from _time(plan)
    yield ""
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
        where = "on the sampler's own chips" if phase.apart else "with what is held"
        yield row(phase.name, plan.peak(phase)) + f" of {plan.capacity / GIB:.2f}, {where}"
        yield from (row(f"  {name}", size) for name, size in phase.parts.items())
        if WORKING not in phase.parts:
            yield f"  {WORKING}: not compiled, since the arrays alone overflow"


def _episodes(plan: Plan, sampler: Engine) -> str:
    rollout = plan.config.rollout
    replicas = plan.hosts * sampler.replicas
    states = f" and {sampler.state_count:,} states" if sampler.state_count else ""
    return (
        f"Episodes at once: {timing.episodes_at_once(plan, sampler)} of {sampler.max_tokens:,} tokens, "
        f"and more if shorter; a step has {rollout.tasks * rollout.group_size}.\n"
        f"Cache: {sampler.cache_tokens:,} tokens{states} in each of {replicas} sampler replica(s)."
    )


def _time(plan: Plan) -> Iterator[str]:
    parts, rollout = timing.estimate(plan), plan.config.rollout
    sampled = "" if plan.method.supervised else f", of which {timing.sampled_tokens(rollout):,} are sampled"
    yield ""
    yield "Estimated time of a step, from bytes and FLOPs at the chips' peak rates, which no run reaches."
    yield f"It takes every episode to have {rollout.max_tokens:,} tokens{sampled}."
    for name, part in parts.items():
        read = f" and {part.read:.2e} bytes" if part.read else ""
        yield f"  {name:<10}{part.seconds:>10,.1f} s for {part.flops:.2e} FLOPs{read}"
    total = sum(part.seconds for part in parts.values())
    if rollout.lag and rollout.devices and "sampling" in parts:  # The two sides work at once.
        total = max(parts["sampling"].seconds, total - parts["sampling"].seconds)
    yield f"  {'in all':<10}{total:>10,.1f} s, without environments, skills or exchanges between chips"


def _cures(plan: Plan) -> list[str]:
    config, mesh, arch = plan.config, plan.student.mesh, plan.student.architecture
    names = {phase.name for phase in plan.overflowing}
    sampling, learning = any(name.endswith(SAMPLING) for name in names), UPDATE in names
    tensor = math.gcd(*tensor_sizes(arch).values(), mesh.size // plan.hosts, config.rollout.devices)
    fewer = config.optimizer.pack_tokens // 2
    cures = {
        f"--config.rollout.cache_tokens={(smaller := _smaller_cache(plan))}, to leave room for the update": (
            smaller >= config.rollout.max_tokens + plan.method.hint_tokens
        ),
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
        "--config.optimizer.moments=bfloat16, which halves the optimiser state": (
            not config.model.lora_rank and config.optimizer.moments == "float32"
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
        "more chips, or larger ones": True,
    }
    return [cure for cure, applies in cures.items() if applies]


def _smaller_cache(plan: Plan) -> int:
    """The tokens that fit beside an update which overflows because of a lag, or else 0."""
    phases = [phase for phase in plan.overflowing if "cache" in phase.parts and SAMPLING not in phase.name]
    if not phases or not plan.sampler:
        return 0
    excess, sampler = max(map(plan.peak, phases)) - plan.capacity + GIB, plan.sampler
    return int(sampler.cache_tokens - excess / sampler.token_bytes) // 1024 * 1024
