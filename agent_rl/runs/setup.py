"""Checks a config against its environment and models, cheapest first, and then loads them."""

import contextlib
import dataclasses
import tempfile
from collections.abc import Callable, Collection
from typing import Any

from etils import epath
from jax.sharding import Mesh

from agent_rl.chat import Chat
from agent_rl.config import SCRATCH, Config
from agent_rl.envs.protocol import Env
from agent_rl.errors import UsageError
from agent_rl.model import Model, make_mesh
from agent_rl.methods.skill_sd.library import Library
from agent_rl.methods.skill_sd.skill import Skill, key_of, read_skills
from agent_rl.methods.skill_sd.writers import make_writer
from agent_rl.runs.store import boards
from agent_rl.runs.store import steering
from agent_rl.data import storage
from agent_rl.runs.store.checkpoints import BASE, Checkpoints, CheckpointId
from agent_rl.runs.store.folder import RunFolder, is_run, read_config
from agent_rl.methods import credit
from agent_rl.runs import models
from agent_rl.methods.decisions.setup import Choosing
from agent_rl.methods.decisions.sources import RecordedDecisions
from agent_rl.runs.display import Display
from agent_rl.runs.evaluation import Evaluator
from agent_rl.runs.learner import Learner, make_objective
from agent_rl.runs.models import check_fit
from agent_rl.methods.on_policy import OnPolicy, task_stream
from agent_rl.runs.recorded_data import data_digest, read_recorded
from agent_rl.runs.resuming import check_checkpoint
from agent_rl.runs.scratch import describe_scratch, describe_scratch_chooser
from agent_rl.methods.supervised import Supervised
from agent_rl.rollout.environments import Environments
from agent_rl.runs.tasks import digest, open_environments

START = CheckpointId("base", 0)
Source = Supervised | OnPolicy | RecordedDecisions


@dataclasses.dataclass(frozen=True)
class Stage:
    name: str
    steps: int
    learning_rate: float
    source: Source


@dataclasses.dataclass(frozen=True)
class Parts:
    """Everything that the loop works with."""

    config: Config
    folder: RunFolder
    checkpoints: Checkpoints
    resumed: CheckpointId
    envs: Environments
    chat: Chat
    learner: Learner
    library: Library | None
    stages: list[Stage]
    evaluator: Evaluator


def set_up(
    config: Config,
    workdir: epath.PathLike,
    env: Callable[..., Env] | None,
    display: Display,
    stack: contextlib.ExitStack,
    given: Collection[str] = (),
    tasks: Any = None,
) -> Parts:
    """What must be closed afterwards goes on `stack`. `given` names the keys that flags have set."""
    folder = stack.enter_context(contextlib.closing(RunFolder(workdir, config, given)))
    asked, config, checkpoints = config, folder.config, Checkpoints(folder.path)
    if kept := [f"{key}={value}" for key, (_, value) in steering.differences(asked, config).items()]:
        display.say(f"The preset has changed since this run began. The run keeps {' and '.join(kept)}.")
    resumed = [START, *checkpoints.marks()][-1]
    check_checkpoint(folder.path, resumed, config)
    mesh = make_mesh(config.mesh.data, config.mesh.fsdp, config.mesh.tensor)
    dtype = models.run_dtype(folder.path, mesh) if is_run(folder.path) else models.compute_dtype(config)
    config, objective = models.with_dtype(config, dtype), make_objective(config)
    credit.advantage_function(config.grpo.advantage)
    boards.check_installed(config)
    envs = stack.enter_context(open_environments(config, env, tasks=tasks))
    envs.rewards.configure(config)
    choosing = Choosing(config, envs, mesh, folder, display.say, stack) if config.decides else None
    if config.warm_start.steps and not (choosing or config.sft.data or envs.has_expert()):
        display.warn("expert", "The warm start is left out: it needs sft.data or an environment's expert().")
        config = dataclasses.replace(config, warm_start=dataclasses.replace(config.warm_start, steps=0))
    recorded = [] if choosing else read_recorded(config, envs)
    fixed = read_skills(config.skills.file) if config.method == "skill_sd" and config.skills.file else []
    _check_hints(config, envs, fixed, display)

    if resumed != START:
        described = folder.path / "model"
    elif config.model.name == SCRATCH:
        described = epath.Path(stack.enter_context(tempfile.TemporaryDirectory()))
        if choosing:
            describe_scratch_chooser(config, choosing.visits.first, described)
        else:
            describe_scratch(config, envs, recorded, described)
    else:
        described = models.description(config.model.name)
    chat = Chat.load(described, False if choosing else config.model.thinking)
    check_fit(config.model.name, described, config, mesh)
    (choosing or envs).check_prompts(chat)
    teacher = _frozen_teacher(config, chat, mesh)
    library = None
    if config.method == "skill_sd":
        writer = make_writer(config, lambda name: models.load_model(name, dtype, mesh=mesh))
        library = stack.enter_context(contextlib.closing(Library(config.skills, writer, fixed)))

    if resumed == START:
        learner = Learner(models.new_student(config, described, mesh), config, objective)
    else:
        learner = Learner(models.resumed_student(config, folder.path, resumed, mesh), config, objective)
    before = digest(envs, config, read_config(folder.path).eval) if is_run(folder.path) else None
    folder.begin(digest(envs, config, config.eval), dtype, resumed, data_digest(config, recorded), before)
    _announce(folder, resumed, display)
    if resumed == START:
        folder.write(lambda: _copy_description(described, chat, folder.path / "model"))
        if learner.frozen:
            checkpoints.save(BASE, {"frozen": learner.frozen}, {})

    supervised: Source
    source: Source
    if choosing:
        supervised, source, evaluator = choosing.parts(chat, learner)
    else:
        supervised, evaluator = Supervised(config, envs, chat, recorded), Evaluator(config, envs, chat)
        source = (
            Supervised(config, envs, chat, recorded, skipped=config.warm_start.steps)
            if config.method == "sft"
            else OnPolicy(config, envs, chat, learner, teacher, library)
        )
    stages = [
        Stage("warm_start", config.warm_start.steps, config.warm_start.learning_rate, supervised),
        Stage(config.method, config.steps, config.optimizer.learning_rate, source),
    ]
    stages = [stage for stage in stages if stage.steps]
    return Parts(config, folder, checkpoints, resumed, envs, chat, learner, library, stages, evaluator)


def check_teacher(name: str, config: Config, student: Chat | None, mesh: Mesh) -> None:
    """Refuses a teacher that cannot grade the student. `student` is None while it has no vocabulary yet."""
    described = models.description(name)
    if student and Chat.load(described).vocabulary_hash() != student.vocabulary_hash():
        raise UsageError(
            f"The teacher {name} has another vocabulary than the student, so it cannot grade its tokens. "
            "Choose one of the student's family, or train on its episodes with agent-rl collect and sft."
        )
    check_fit(name, described, config, mesh)


def _announce(folder: RunFolder, resumed: CheckpointId, display: Display) -> None:
    for change in folder.changes:
        old, new = (steering.as_text(change[side]) for side in ("old", "new"))
        display.say(
            f"Changed {change['key']} from {old} to {new} after step {resumed.step} of {resumed.stage}."
        )
    keys = {change["key"] for change in folder.changes}
    if keys & steering.VALIDATING and resumed != START:
        display.say("Earlier validation scores no longer count toward the best checkpoint.")
    if keys & steering.TESTING and any(row.get("split") == "test" for row in folder.evals):
        display.say("The earlier stages keep their tests, which had the old settings.")


def _frozen_teacher(config: Config, chat: Chat, mesh: Mesh) -> Model | None:
    name = config.teacher.model
    if config.method != "opd" or not name:
        return None
    check_teacher(name, config, chat, mesh)
    return models.load_model(name, models.compute_dtype(config), mesh=mesh)


def _check_hints(config: Config, envs: Environments, fixed: list[Skill], display: Display) -> None:
    """Says so now if the teacher will never know more than the student."""
    if config.method == "opsd" and not any(task.privileged for task in envs.tasks["train"]):
        raise UsageError(
            "The method opsd shows the teacher each task's `privileged` text, and no task has any."
        )
    if config.method != "skill_sd" or not config.steps:
        return
    skills, per_step, stream = config.skills, config.rollout.tasks, task_stream(config, envs)
    ready = {skill.key: 0 for skill in fixed}
    for position in range(config.steps * per_step):
        key, step = key_of(stream[position], skills.per), position // per_step
        if ready.get(key, config.steps) <= step:
            return
        if skills.writer != "none":
            ready.setdefault(key, step + skills.delay)
    if skills.writer != "none":
        cure = "Set skills.per=family, use fewer tasks, or train longer."
        display.warn(
            "recur", f"No {skills.per} will recur in {config.steps} steps, so no skill will be used. {cure}"
        )
    elif fixed:
        display.warn(
            "recur", f"No skill in {skills.file} has the key of a training {skills.per}. Check skills.per."
        )


def _copy_description(source: epath.Path, chat: Chat, target: epath.Path) -> None:
    with storage.writing(target):
        chat.save(target)
        (target / "config.json").write_bytes((source / "config.json").read_bytes())
