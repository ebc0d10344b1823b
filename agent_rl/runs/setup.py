"""Checks a config against its environment and models, cheapest first, and then loads them."""

import contextlib
import dataclasses
import tempfile
from collections.abc import Callable, Collection
from typing import Any

from etils import epath
from jax.sharding import Mesh

from agent_rl import presets
from agent_rl.chat import Chat
from agent_rl.config import METHODS, SCRATCH, Config
from agent_rl.data import storage
from agent_rl.envs.protocol import Env
from agent_rl.errors import UsageError
from agent_rl.learning.state import frozen
from agent_rl.model import passed_over
from agent_rl.runs import contract, models, scratch
from agent_rl.runs.display import Display
from agent_rl.runs.method import Method
from agent_rl.runs.optimizer import adamw
from agent_rl.runs.resuming import check_checkpoint
from agent_rl.runs.run import Run
from agent_rl.runs.store import boards, steering
from agent_rl.runs.store.checkpoints import BASE, CheckpointId, Checkpoints
from agent_rl.runs.store.folder import RunFolder, is_run, read_config
from agent_rl.runs.student import Student
from agent_rl.runs.tasks import digest, open_environments

START = CheckpointId("base", 0)


@dataclasses.dataclass(frozen=True)
class Stage:
    name: str
    steps: int
    learning_rate: float
    method: Method
    after: int = 0
    """The steps of the stages before it."""


def set_up(
    config: Config,
    workdir: epath.PathLike,
    env: Callable[..., Env] | None,
    display: Display,
    stack: contextlib.ExitStack,
    given: Collection[str] = (),
    tasks: Any = None,
) -> tuple[Run, list[Stage], CheckpointId]:
    """Also returns where the run resumes. `given` names the keys that flags have set."""
    contract.load_method(config)
    folder = stack.enter_context(contextlib.closing(RunFolder(workdir, config, given)))
    asked, config, checkpoints = config, folder.config, Checkpoints(folder.path)
    if kept := [f"{key}={value}" for key, (_, value) in steering.differences(asked, config).items()]:
        display.say(f"The preset has changed since this run began. The run keeps {' and '.join(kept)}.")
    resumed = [START, *checkpoints.marks()][-1]
    check_checkpoint(folder.path, resumed, config)
    mesh = models.training_mesh(config)
    dtype = models.run_dtype(folder.path, mesh) if is_run(folder.path) else models.compute_dtype(config)
    config = models.with_dtype(config, dtype)
    boards.check_installed(config)
    envs = stack.enter_context(open_environments(config, env, tasks=tasks))
    envs.rewards.configure(config)
    method = contract.load_method(config)
    run = Run(method, envs, display, stack)
    run.folder, run.mesh = folder, mesh
    warm_start = run.start(method).warm_start()
    contract.check_state(method)
    if (warm_steps := config.warm_start.steps) and not getattr(warm_start, "has_data", True):
        display.warn("expert", "The warm start is left out: it needs sft.data or an environment's expert().")
        warm_steps = 0
    stages = [
        Stage("warm_start", warm_steps, config.warm_start.learning_rate, warm_start),
        Stage(config.stage, config.steps, config.optimizer.learning_rate, method, warm_steps),
    ]

    wording = method if type(method).vocabulary is not Method.vocabulary else warm_start
    described = folder.path / "model" if resumed != START else describe(wording, stack)
    run.chat = chat = Chat.load(
        described, False if config.decides else config.model.thinking, config.model.tool_syntax
    )
    hint_tokens = max(method.hint_tokens, warm_start.hint_tokens)
    models.check_fit(config.model.name, described, config, mesh, hint_tokens)
    method.check_prompts(chat)
    check_teacher(method, chat, mesh)
    if resumed == START:
        model = models.new_student(config, described, mesh)
    else:
        model = models.resumed_student(config, folder.path, resumed, mesh)
    version = resumed.step + warm_steps * (resumed.stage == config.stage)
    run.weights = Student(dataclasses.replace(model, version=version, own_chat=chat), adamw(config.optimizer))
    for role in method.models:
        run.model(role)

    before = digest(envs, config, read_config(folder.path).eval) if is_run(folder.path) else None
    folder.begin(digest(envs, config, config.eval), dtype, resumed, run.data_digest, before)
    _announce(folder, resumed, display)
    _warn_of_idle_keys(method, display)
    if resumed == START:
        folder.write(lambda: _copy_description(described, chat, folder.path / "model"))
        if base := frozen(model):
            checkpoints.save(BASE, {"frozen": base}, {})
    return run, [stage for stage in stages if stage.steps], resumed


def describe(method: Method, stack: contextlib.ExitStack) -> epath.Path:
    """The folder with the `config.json` and the tokenizer of a student that has not begun."""
    keys = method.config.model
    if keys.name != SCRATCH:
        return models.description(keys.name)
    folder = epath.Path(stack.enter_context(tempfile.TemporaryDirectory()))
    scratch.describe(keys.scratch, *method.vocabulary(), folder)
    return folder


def check_teacher(method: Method, student: Chat | None, mesh: Mesh) -> None:
    """Refuses a teacher that cannot grade the student. `student` is None while it has no vocabulary yet."""
    if not (name := method.models.get("teacher")):
        return
    described = models.description(name)
    if student and Chat.load(described).vocabulary_hash() != student.vocabulary_hash():
        raise UsageError(
            f"The teacher {name} has another vocabulary than the student, so it cannot grade its tokens. "
            "Choose one of the student's family, or train on its episodes with agent-rl collect and sft."
        )
    models.check_fit(name, described, method.config, mesh, method.hint_tokens)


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


def _warn_of_idle_keys(method: Method, display: Display) -> None:
    """Nobody knows what a user's method reads."""
    config = method.config
    ignored = getattr(method, "ignored", ()) if config.method in METHODS else ()
    changed = steering.differences(presets.resolve({}), config)
    idle = {key: value for key, (_, value) in changed.items() if key.startswith(ignored) and value != "none"}
    for name in presets.preset_files() if idle else ():  # A preset also has keys for other methods.
        shipped = presets.flatten(dataclasses.asdict(presets.resolve(name)))
        idle = {key: value for key, value in idle.items() if value != shipped[key]}
    if idle:
        display.warn("idle", f"With method={config.method}, setting {', '.join(idle)} has no effect.")


def _copy_description(source: epath.Path, chat: Chat, target: epath.Path) -> None:
    with storage.writing(target):
        chat.save(target)
        (target / "config.json").write_bytes((source / "config.json").read_bytes())
        passed_over.keep(source, target)
