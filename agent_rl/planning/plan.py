"""What a run would hold on each chip, from shapes alone and from compiling its real programs."""

import contextlib
import dataclasses
import functools
import pathlib
import re
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from etils import epath
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from agent_rl import presets
from agent_rl.config import SCRATCH, Config
from agent_rl.errors import UsageError
from agent_rl.learning import options, packing, scoring
from agent_rl.learning.divergences import Form, Teacher
from agent_rl.learning.programs import accumulate, apply, as_argument, signals_like
from agent_rl.losses import Mixture
from agent_rl.methods.decisions.prompts import LETTERS
from agent_rl.methods.decisions.rollout import EXECUTOR, OPTION_TEACHER
from agent_rl.methods.skill_sd.method import WRITER
from agent_rl.methods.skill_sd.writers import local_context
from agent_rl.model import (
    BATCH,
    Model,
    abstract_variables,
    check_mesh,
    fused,
    make_mesh,
    output_embedding,
    read_architecture,
    shardings,
)
from agent_rl.planning import gpus
from agent_rl.planning.chips import Chip
from agent_rl.planning.topology import Slice
from agent_rl.rollout.sampler import make_engine
from agent_rl.runs import models
from agent_rl.runs.contract import load_method
from agent_rl.runs.method import Method
from agent_rl.runs.models import check_fit
from agent_rl.runs.optimizer import adamw
from agent_rl.runs.run import hinted_pack_tokens
from agent_rl.sampling import Engine, batches, programs
from agent_rl.sampling.engine import DECODE_STEPS, decode_rows
from agent_rl.sampling.memory import device_bytes
from agent_rl.sampling.weights import needs_copy, sampling_dtype

SAMPLING, SCORING, UPDATE, WORKING = "sampling", "teacher's scoring", "update", "working memory"
_STOP_IDS = (0, 1)
"""Stand-ins, since no tokenizer is read. Their values change no shape."""
_OVERFLOW = re.compile(r"(?is)out of memory.{0,30}hbm.*?([\d.]+)([GT])\b")
"""The compiler's refusal, with the memory that the program and its arguments would take."""


@dataclasses.dataclass(frozen=True)
class Phase:
    """A part of a step, and the bytes on each chip that it adds to those held throughout."""

    name: str
    parts: dict[str, int]
    """Without `WORKING` if the arrays alone overflow, and so nothing was compiled."""
    hlo: dict[str, str]
    """The compiled programs, by name."""
    apart: bool = False
    """Whether it runs on the sampler's own chips, which hold nothing throughout."""


@dataclasses.dataclass(frozen=True)
class Plan:
    config: Config
    method: Method
    student: Model
    teacher: Model | None
    chip: Chip
    capacity: int
    hosts: int
    held: dict[str, int]
    phases: list[Phase]
    sampler: Engine | None
    """The one that plays the episodes. A chooser has none, unless its executor is a local model."""
    row_tokens: int
    attention: str
    """The path of attention in training."""

    def peak(self, phase: Phase) -> int:
        return sum(self.held.values()) * (not phase.apart) + sum(phase.parts.values())

    @property
    def overflowing(self) -> list[Phase]:
        return [phase for phase in self.phases if self.peak(phase) > self.capacity]


def make_plan(config: Config, chips: Slice, starting: Callable[[str], None]) -> Plan:
    """Compiles each program at its largest shape. `starting` hears of each phase before its turn."""
    with gpus.without_cudnn(chips.chip.gpu) if chips.chip.gpu else contextlib.nullcontext():
        return _make_plan(config, chips, starting)


def _make_plan(config: Config, chips: Slice, starting: Callable[[str], None]) -> Plan:
    if config.model.name == SCRATCH:
        raise UsageError("A model from scratch has no config.json yet. Set model.name to a run of it.")
    mesh, apart = models.training_mesh(config, chips.devices), config.rollout.devices
    host = make_mesh(-1, 1, config.mesh.tensor, chips.host[: len(chips.host) - apart])
    playing = make_mesh(-1, 1, config.mesh.tensor, chips.host[-apart:])
    dtype = "bfloat16" if config.model.dtype == "auto" else config.model.dtype
    student = _abstract_model(config.model.name, config, mesh, dtype, trained=True)
    method = load_method(config)
    check_fit(config.model.name, student.folder, config, mesh, method.hint_tokens)
    frozen = dict(student.variables)
    name = "lora" if "lora" in frozen else "params"
    trainable = {name: frozen.pop(name)}
    others = {role: _abstract_model(name, config, mesh, dtype) for role, name in method.models.items()}
    if teacher := others.get("teacher"):
        check_fit(method.models["teacher"], teacher.folder, config, mesh, method.hint_tokens)

    held = {"trained weights": device_bytes(trainable)}
    held["optimiser state"] = device_bytes(_moments(config, trainable, mesh)[1:])
    held |= {f"{name} snapshot": device_bytes(trainable) for name in method.snapshots}
    held |= {"frozen base": device_bytes(frozen)} if frozen else {}
    held |= {role: device_bytes(model.variables) for role, model in others.items()}
    planner = _Planner(config, chips, sum(held.values()), starting)

    longest, hint = config.rollout.max_tokens, method.hint_tokens
    reads_hints = config.sft.skill_share or config.sft.route_share
    learned = config.teacher.max_hint_tokens if reads_hints else hint * (not method.has_teacher)
    row_tokens = packing.buckets(config.optimizer.pack_tokens, longest + learned)[-1]

    def engine(model: Model) -> Engine:
        shown = hint * (config.teacher.acts or not method.has_teacher)
        limits = dataclasses.replace(config.rollout, devices=0)
        return make_engine(dataclasses.replace(model, mesh=playing), _STOP_IDS, limits, shown)

    sampler = None
    if config.decides:
        planner.choosing("chooser's scoring", student, host, row_tokens)
        if option_teacher := others.pop(OPTION_TEACHER, None):
            planner.choosing(f"{OPTION_TEACHER}'s scoring", option_teacher, host, row_tokens)
        if executor := others.pop(EXECUTOR, None):
            planner.sampling(f"{EXECUTOR}'s {SAMPLING}", executor, sampler := engine(executor))
    else:
        planner.sampling(SAMPLING, student, sampler := engine(student), apart=bool(apart))
    if writer := others.pop(WRITER, None):
        arch, requests = writer.architecture, config.rollout.tasks * config.skills.per_group
        writing = Engine(arch, host, dtype, _STOP_IDS, local_context(config, arch), requests)
        # The student's own base runs the student's programs on fewer rows, so it needs no compiling.
        alike = writer.folder == student.folder and requests <= config.rollout.concurrency and not apart
        planner.sampling(f"skill writer's {SAMPLING}", writer, writing, planner.phases[0] if alike else None)
    for role, model in others.items():  # A teacher only scores, unless it acts.
        if model is not teacher or config.teacher.acts:
            planner.sampling(f"{role}'s {SAMPLING}", model, engine(model), apart=bool(apart))
    # Student and reference score the same way, in less than an update takes.
    if method.has_teacher or teacher:
        planner.scoring(teacher or student, longest + hint, hinted_pack_tokens(config, hint))
    planner.learning(method, student, teacher or student, trainable, frozen, row_tokens)
    if config.rollout.lag and not method.supervised and not apart:
        planner.beside_the_rollout()
    kernel = fused.choose(mesh.abstract_mesh, np.dtype(dtype), row_tokens, student.architecture.head_dim)
    attention = kernel.__name__ if kernel else "plain"
    sizes = (chips.chip, chips.capacity, len(chips.devices) // len(chips.host), held, planner.phases)
    return Plan(config, method, student, teacher, *sizes, sampler, row_tokens, attention)


def _abstract_model(name: str, config: Config, mesh: Mesh, dtype: str, trained: bool = False) -> Model:
    carried = epath.Path(next(iter(presets.preset_files().values())).parent / "models" / name)
    known = not pathlib.Path(name).exists() and (carried / "config.json").exists()
    folder = carried if known else models.description(name)
    arch = models.student_architecture(folder, config) if trained else read_architecture(folder)
    check_mesh(arch, mesh)
    stored = "float32" if trained and not arch.lora_rank else dtype
    return Model(arch, abstract_variables(arch, stored, mesh, "training"), mesh, dtype, folder)


def _placed(arrays: Any, mesh: Mesh, spec: P) -> Any:
    return jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=NamedSharding(mesh, spec)), arrays
    )


def _moments(config: Config, trainable: Any, mesh: Mesh) -> Any:
    shapes = jax.eval_shape(adamw(config.optimizer).init, trainable)
    return jax.tree.map(lambda x, to: x.update(sharding=to), shapes, shardings(shapes, mesh, "training"))


def _sampling_copy(model: Model, host: Mesh) -> tuple[Any, int]:
    """The weights that a host samples with, and the bytes on each chip of those that must be copied."""
    copied = []

    def copy(path: tuple, leaf: Any, target: NamedSharding) -> jax.ShapeDtypeStruct:
        kind = sampling_dtype(path, leaf, model.dtype)
        result = leaf.update(dtype=kind, sharding=NamedSharding(host, target.spec))
        if needs_copy(leaf, kind, target):
            copied.append(result)
        return result

    layout = shardings(model.variables, model.mesh, "sampling")
    return jax.tree.map_with_path(copy, model.variables, layout), device_bytes(copied)


def _empty_pack(mesh: Mesh, size: int, room: float = packing.ENTRIES_PER_TOKEN) -> packing.Pack:
    return _placed(packing.empty_pack(scoring.batch_rows(mesh), size, room), mesh, P(BATCH))


def _letters(pack: packing.Pack) -> jax.ShapeDtypeStruct:
    return pack.entries.update(shape=(pack.entries.shape[0], len(LETTERS)))  # type: ignore


def _divergence(method: Method) -> str | None:
    """The exact divergence that its loss reads. Each kind takes about as much memory."""
    if isinstance(method.loss, Mixture):
        term = method.config.teacher.term
        return term.removeprefix("exact_") if method.has_teacher and term.startswith("exact_") else None
    values: Any = jax.ShapeDtypeStruct((1, 1), np.float32)
    tokens = signals_like(values, values.update(dtype=bool), tuple(method.signals))._replace(logp=values)
    try:
        jax.eval_shape(lambda tokens: method.loss(tokens), tokens)
    except Exception:  # `load_method` has traced it with a divergence.
        return "forward_kl"
    return None


class _Planner:
    """Collects the phases. `held` is what each chip that trains holds throughout."""

    def __init__(self, config: Config, chips: Slice, held: int, starting: Callable[[str], None]):
        self._config, self._starting = config, starting
        self._free = {False: chips.capacity - held, True: chips.capacity}
        self._compiler_options = gpus.COMPILER_OPTIONS if chips.chip.gpu else None
        self.phases: list[Phase] = []

    def sampling(
        self, name: str, model: Model, sampler: Engine, like: Phase | None = None, apart: bool = False
    ) -> None:
        variables, copied = _sampling_copy(model, sampler.mesh)
        copied = device_bytes(variables) if apart else copied
        sampler.size_cache(self._free[apart] - copied)
        cache, replicas, entries = sampler.cache_shape, sampler.replicas, sampler.table_entries
        arrays = {"sampling copy": copied, "cache": device_bytes(cache)}
        if like:
            self.phases.append(Phase(name, like.parts | arrays, {}))
            return
        # Short blocks take the most memory, and all of a host's episodes may fall to one replica.
        chunk = batches.empty_chunk(replicas, sampler.chunk_sizes[-1], batches.SHORT_BLOCK, entries)
        rows = batches.empty_rows(replicas, decode_rows(sampler.concurrency), DECODE_STEPS, entries)
        chunk, rows = _placed((chunk, rows), sampler.mesh, P(BATCH))
        static = sampler.static
        self._add(
            name,
            sampler.mesh,
            arrays,
            apart,
            prefill=functools.partial(programs.prefill.lower, variables, cache, chunk, **static),
            decode=functools.partial(
                programs.decode.lower,
                variables,
                cache,
                rows,
                np.int32(0),
                **static,
                stop_ids=sampler.stop_ids,
            ),
        )

    def scoring(self, model: Model, longest: int, pack_tokens: int) -> None:
        pack = _empty_pack(model.mesh, packing.buckets(pack_tokens, longest)[-1])
        self._add(
            SCORING,
            model.mesh,
            {},
            score=functools.partial(
                scoring.score_pack.lower,
                model.variables,
                pack,
                np.float32(1),
                arch=model.architecture,
                dtype=model.dtype,
            ),
        )

    def choosing(self, name: str, model: Model, host: Mesh, size: int) -> None:
        """On several hosts, each scores options with a copy of its own."""
        variables, mesh, arrays = model.variables, model.mesh, {}
        if host.size < mesh.size:
            (variables, arrays["sampling copy"]), mesh = _sampling_copy(model, host), host
        pack = _empty_pack(mesh, size, options.DECISIONS_PER_TOKEN)
        inputs, static = (
            (pack, _letters(pack), pack.entries),
            {"arch": model.architecture, "dtype": model.dtype},
        )
        score = functools.partial(options.score_pack.lower, variables, inputs, np.float32(1), **static)
        self._add(name, mesh, arrays, score=score)

    def learning(
        self, method: Method, model: Model, grader: Model, trainable: Any, frozen: Any, size: int
    ) -> None:
        config, mesh, one = self._config, model.mesh, np.float32(1)
        pack = _empty_pack(
            mesh, size, options.DECISIONS_PER_TOKEN if config.decides else packing.ENTRIES_PER_TOKEN
        )
        values, mask = pack.entries.update(dtype=np.float32), pack.entries.update(dtype=bool)  # type: ignore
        each = values.update(shape=(*values.shape, len(LETTERS)))
        offered = (_letters(pack), pack.entries, pack.entries, each, each) if config.decides else None
        signals, loss = signals_like(values, mask, tuple(method.signals)), as_argument(method.loss)
        static = {"arch": model.architecture, "dtype": model.dtype, "remat": config.model.remat}
        teacher, arrays = None, {"gradient": device_bytes(trainable)}
        several = not method.supervised and config.optimizer.minibatches * config.optimizer.epochs > 1
        if several and config.rollout.lag:
            arrays["second copy"] = device_bytes(trainable)
        if kind := _divergence(method):
            arch = grader.architecture
            states = values.update(shape=(*values.shape, arch.width), dtype=grader.dtype)
            embedding = output_embedding(grader.variables, arch).update(dtype=grader.dtype)  # type: ignore
            teacher = Teacher(states, embedding, Form(kind, config.teacher.top_k, arch.logit_cap))
            arrays["teacher's states"] = device_bytes(teacher)
        self._add(
            UPDATE,
            mesh,
            arrays,
            accumulate=functools.partial(
                accumulate.lower,
                trainable,
                trainable,
                frozen,
                pack,
                signals,
                mask,
                loss,
                one,
                offered,
                teacher,
                **static,
            ),
            apply=functools.partial(
                apply.lower,
                trainable,
                _moments(config, trainable, mesh),
                trainable,
                one,
                {"learning_rate": one},
                optimizer=adamw(config.optimizer),
            ),
        )

    def beside_the_rollout(self) -> None:
        """With a lag, scoring and the update take turns with the sampler, whose arrays stay meanwhile."""
        first = self.phases[0]
        for at, phase in enumerate(self.phases):
            if phase.name in (SCORING, UPDATE):
                parts = {name: size for name, size in first.parts.items() if name != WORKING} | phase.parts
                self.phases[at] = dataclasses.replace(phase, parts=parts)

    def _add(
        self, name: str, mesh: Mesh, arrays: dict[str, int], apart: bool = False, **calls: functools.partial
    ) -> None:
        hlo, working = {}, []
        if sum(arrays.values()) <= self._free[apart]:
            self._starting(name)
            for program, call in calls.items():
                with jax.set_mesh(mesh):
                    lowered = call()
                shapes = [x for x in jax.tree.leaves(call.args) if isinstance(x, jax.ShapeDtypeStruct)]
                needed, hlo[program] = _compile(lowered, device_bytes(shapes), self._compiler_options)
                working.append(needed)
        self.phases.append(Phase(name, arrays | ({WORKING: max(working)} if working else {}), hlo, apart))


def _compile(lowered: Any, arguments: int, compiler_options: dict | None = None) -> tuple[int, str]:
    """What a program needs beside its arguments, and its HLO unless the compiler finds no room for it."""
    try:
        compiled = lowered.compile(compiler_options)
    except jax.errors.JaxRuntimeError as error:
        if not (total := _OVERFLOW.search(str(error))):
            raise
        return int(float(total[1]) * 1024 ** (3 + "GT".index(total[2]))) - arguments, ""
    use = compiled.memory_analysis()
    results = use.output_size_in_bytes - use.alias_size_in_bytes
    return use.temp_size_in_bytes + results + use.generated_code_size_in_bytes, compiled.as_text()
