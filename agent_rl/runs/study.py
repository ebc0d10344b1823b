"""Runs a study. Arms that agree up to their method start from one run of those stages."""

import contextlib
import dataclasses
import functools
import gc

import filelock
from etils import epath

from agent_rl import hosts, runtime, seeds
from agent_rl.analysis.comparison import compare, format_table
from agent_rl.analysis.report import write_report
from agent_rl.chat import Chat
from agent_rl.config import METHODS, SCRATCH, STEP_KEYS, Config, SkillsConfig, TeacherConfig
from agent_rl.data import storage
from agent_rl.data.runs import StoredRun
from agent_rl.data.skills import read_skills
from agent_rl.errors import UsageError
from agent_rl.model import locate
from agent_rl.runs import models
from agent_rl.runs.contract import load_method
from agent_rl.runs.display import Display
from agent_rl.runs.method import Method
from agent_rl.runs.models import check_fit
from agent_rl.runs.setup import START, check_teacher
from agent_rl.runs.store import folder, forks, steering
from agent_rl.runs.store.checkpoints import Checkpoints
from agent_rl.runs.studies import Study, run_folder
from agent_rl.runs.training import train

SHARED = ".shared"
_SUPERVISED_DECISION_KEYS = (
    *("collect", "states", "rounds", "round_steps", "collect_temperature", "mistakes", "replay_rate"),
    *("teacher", "gold_weight", "brier_weight", "batch_size", "shuffle_steps"),
)


def run_study(study: Study, workdir: epath.PathLike) -> None:
    """Goes seed by seed, so that a study that was cut short is balanced. Finished runs are skipped."""
    runtime.start()
    with hosts.together():
        _run(study, storage.absolute(workdir), Display())


def _run(study: Study, workdir: epath.Path, display: Display) -> None:
    if folder.is_run(workdir) or (workdir.exists() and not workdir.is_dir()):
        raise UsageError(f"The workdir {workdir} is a file or a single run. Choose a new folder.")
    _check_arms(study, workdir)
    arms: dict[str, list[epath.Path]] = {}
    for seed, configs in study.runs.items():
        for name, config in configs.items():
            arms.setdefault(name, []).append(workdir / run_folder(name, seed))
            train_arm(name, config, workdir, display)
        hosts.on_first(lambda: display.say(f"\n{_tabulate(arms, study.baseline, workdir)}"))
    display.say(f"\nThe report is in {workdir / 'report.html'}, and its figures in comparison.json.")


def train_arm(name: str, config: Config, workdir: epath.Path, display: Display) -> None:
    """Trains one seed of one arm within a study's folder."""
    path = workdir / run_folder(name, config.seed)
    _begin(config, path, workdir, display)
    _train(config, path, f"Seed {config.seed}, arm {name}", display)


def _begin(config: Config, path: epath.Path, workdir: epath.Path, display: Display) -> None:
    """Gives a new run the stages that it has in common with others, and runs those if none has yet."""
    cls = type(load_method(config))
    is_usual = (cls.warm_start, cls.evaluate, cls.supervised) == (Method.warm_start, Method.evaluate, False)
    if not any(hosts.gather(forks.is_new(path))) or not (is_usual or config.method in METHODS):
        return
    source = None
    for title, common in _shared_stages(config).items():
        stage = workdir / SHARED / f"{seeds.derive(repr(common)):016x}"
        if source and any(hosts.gather(forks.is_new(stage))):
            hosts.on_first(functools.partial(_branch, source, stage, common))
        _train(common, stage, f"Seed {config.seed}, {title}", display)
        source = stage
    hosts.on_first(functools.partial(_branch, stage, path, config))


def _shared_stages(config: Config) -> dict[str, Config]:
    """A pretrained model's test is the same whatever follows it. A new model's vocabulary is not."""
    common = shared_config(config)
    if config.model.name == SCRATCH or not config.warm_start.steps:
        return {"before the method": common}
    cold = dataclasses.replace(config, warm_start=dataclasses.replace(config.warm_start, steps=0))
    if config.decides:
        unused = {key: getattr(Config().decision, key) for key in _SUPERVISED_DECISION_KEYS}
        cold = dataclasses.replace(cold, decision=dataclasses.replace(config.decision, **unused))
    else:
        cold = dataclasses.replace(cold, method="grpo")
    return {"the base model": shared_config(cold), "before the method": common}


def _check_arms(study: Study, workdir: epath.Path) -> None:
    """Looks for what each unfinished arm will load, so that a later one does not fail hours from now."""
    earlier: set[epath.Path] = set()
    checked: set[str] = set()
    for seed, configs in study.runs.items():
        for name, config in configs.items():
            path = workdir / run_folder(name, seed)
            _check_unsteered(config, path)
            if name not in checked and not _is_finished(config, path):
                checked.add(name)
                try:
                    _check_inputs(config, earlier, begun=folder.is_run(path))
                except UsageError as error:
                    raise UsageError(f"In the arm {name}: {error}") from error
            earlier.add(path)


def _check_inputs(config: Config, earlier: set[epath.Path], begun: bool) -> None:
    """What lies in one of the `earlier` runs of this study may not be there yet."""

    def is_awaited(name: str) -> bool:
        path = storage.absolute(name)
        return not earlier.isdisjoint([path, *path.parents])

    mesh = models.training_mesh(config)
    student, method = None, load_method(config)
    if not begun and config.model.name != SCRATCH and not is_awaited(config.model.name):
        described = models.description(config.model.name)
        check_fit(config.model.name, described, config, mesh, method.hint_tokens)
        _check_weights(config.model.name)
        student = Chat.load(described)
    for role, name in method.models.items():
        if name != config.model.name and not is_awaited(name):
            if role == "teacher":
                check_teacher(method, student, mesh)
            _check_weights(name)
    if config.skills.file and not is_awaited(config.skills.file):
        read_skills(config.skills.file)


def _check_weights(name: str) -> None:
    """A hub model is downloaded now."""
    if folder.is_run(path := storage.absolute(name)):
        Checkpoints(path).choose("best")
    else:
        locate(name)


def shared_config(config: Config) -> Config:
    """The run of `config`'s base test and warm start alone. What they ignore is back at its default."""
    default, replace = Config(), dataclasses.replace

    def reset(section: str, *keys: str) -> dict:
        values = {key: getattr(getattr(default, section), key) for key in keys}
        return {section: replace(getattr(config, section), **values)}

    if config.decides:  # Its warm start plays too, so more keys matter.
        unshared = reset("optimizer", "learning_rate", "minibatches", "epochs") | reset("eval", "every")
        return replace(config, method="decision_sft", steps=0, profile=False, grpo=default.grpo, **unshared)
    # A vocabulary from scratch is trained on `sft.data` if any stage reads that.
    supervised = config.method == "sft" or config.warm_start.steps
    return replace(
        config,
        method="sft" if supervised else "grpo",
        method_kwargs={},
        routes=default.routes,
        steps=0,
        profile=False,
        grpo=default.grpo,
        teacher=TeacherConfig(max_hint_tokens=config.teacher.max_hint_tokens),
        skills=SkillsConfig(writer="none", per=config.skills.per),
        endpoint=config.endpoint if config.env.reward else default.endpoint,  # A judge needs it.
        **reset("rollout", *STEP_KEYS),
        **reset("optimizer", "learning_rate", "minibatches", "epochs"),
        **reset("eval", "every"),
    )


def _check_unsteered(config: Config, path: epath.Path) -> None:
    """A run may change keys on resuming, but an arm that did would be compared under a false name."""
    if not folder.is_run(path):
        return
    old, new = folder.read_config(path), folder.as_begun(config, path)
    defining = steering.identity(new)
    if keys := [key for key in steering.differences(old, new) if key in defining]:
        cause = f"another config: {steering.describe(keys, old, new)}"
    elif keys := [change["key"] for change in folder.read_changes(path) if change["key"] in defining]:
        cause = f"a {keys[0]} that was changed on the way"
    else:
        return
    raise UsageError(
        f"{path} holds a run with {cause}. A study cannot mix settings. Choose a new workdir, or give the "
        "arm another name."
    )


def _is_finished(config: Config, path: epath.Path) -> bool:
    if not folder.is_run(path) or not (path / "report.html").exists():
        return False
    if folder.read_config(path) != folder.as_begun(config, path):
        return False
    ends = [("base", 0), ("warm_start", config.warm_start.steps), (config.stage, config.steps)]
    end = next((end for end in reversed(ends) if end[1]), ends[0])
    return any((row["stage"], row.get("trained_steps")) == end for row in StoredRun(path).evals)


def _train(config: Config, path: epath.Path, title: str, display: Display) -> None:
    _check_unsteered(config, path)
    if all(hosts.gather(_is_finished(config, path))):
        return
    display.say(f"\n{title}", "bold")
    train(config, path)
    gc.collect()  # Cycles would hold this run's weights while the next one loads its own.


def _branch(source: epath.Path, target: epath.Path, config: Config) -> None:
    """Makes `target` the folder that `config` would have left if stopped before its method."""
    last = [START, *Checkpoints(source).marks()][-1]
    forks.branch(source, last, target, {"config": dataclasses.asdict(config), "changes": []})


def _one_writer(workdir: epath.Path) -> contextlib.AbstractContextManager:
    """Processes with other seeds may end at the same moment. An object store replaces a file whole."""
    return contextlib.nullcontext() if storage.is_remote(workdir) else filelock.FileLock(workdir / ".lock")


def _tabulate(arms: dict[str, list[epath.Path]], baseline: str, workdir: epath.Path) -> str:
    comparison = compare(
        {name: [StoredRun(path) for path in paths] for name, paths in arms.items()}, baseline
    )
    with storage.writing(workdir), _one_writer(workdir):
        storage.write_document(workdir / "comparison.json", dataclasses.asdict(comparison))
        write_report([path for paths in arms.values() for path in paths], workdir / "report.html", baseline)
    return format_table(comparison)
