"""Sets a run up, and hands it to the loop."""

import contextlib
import dataclasses
from collections.abc import Callable, Collection
from typing import Any

import jax
from etils import epath

from agent_rl import hosts, presets, runtime
from agent_rl.config import Config
from agent_rl.data.runs import Row
from agent_rl.envs import registry
from agent_rl.errors import UsageError
from agent_rl.rollout.rewards import Reward, with_reward
from agent_rl.runs.display import Display
from agent_rl.runs.loop import Loop
from agent_rl.runs.setup import set_up
from agent_rl.runs.store.boards import MetricWriter
from agent_rl.serving import harness
from agent_rl.serving.harness import is_harness
from agent_rl.stopping import Signals, Stopped


def train(
    config: Any,
    workdir: epath.PathLike,
    env: Callable[..., Any] | None = None,
    reward: Reward | None = None,
    tasks: Any = None,
) -> list[Row]:
    """Trains, or resumes the run in `workdir`, and returns each stage's test rows.

    After an exception or a signal, the last complete step is saved before the run stops. SIGTERM then raises
    `SystemExit(0)`.

    Args:
        config: A preset's name, a config file, a ConfigDict, or a nested dict of the keys to change.
        workdir: The run folder.
        env: An environment's class, in place of `env.name`, or a harness, `run(task, base_url)`, in place
            of `env.harness`. It is called with `env.kwargs`.
        reward: A reward function or a `Judge`, or a list or a dict of them, in place of `env.reward`.
        tasks: The training tasks, as a list or a Hugging Face `Dataset`, or a mapping of these by split.
    """
    config = presets.resolve(config)
    if env is not None:
        name = f"{getattr(env, '__module__', '')}:{getattr(env, '__qualname__', type(env).__name__)}"
        keys: dict[str, Any] = {"harness": name} if is_harness(env) else {"name": name, "harness": None}
        keys |= _own_kwargs(config, env)
        config = dataclasses.replace(config, env=dataclasses.replace(config.env, **keys))
    return run(config if reward is None else with_reward(config, reward), workdir, env, tasks=tasks)


def _own_kwargs(config: Config, env: Callable[..., Any]) -> dict[str, Any]:
    """A preset's arguments belong to its own environment, so they go if `env` cannot take them."""
    try:
        if config.env.kwargs in (presets.resolve(name).env.kwargs for name in presets.preset_files()):
            harness.factory(env, config.env.kwargs) if is_harness(env) else registry.factory(
                env, config.env.kwargs
            )
    except UsageError:
        return {"kwargs": {}}
    return {}


def run(
    config: Config,
    workdir: epath.PathLike,
    env: Callable[..., Any] | None = None,
    given: Collection[str] = (),
    tasks: Any = None,
) -> list[Row]:
    """`given` names the keys that flags have set."""
    runtime.start()
    display = Display()
    with Signals() as signals, hosts.together(), contextlib.ExitStack() as stack:
        if jax.process_count() > 1:  # A lone host has nothing to save yet, and nobody to leave waiting.
            signals.listen()
        run, stages, resumed = set_up(config, workdir, env, display, stack, given, tasks)
        signals.listen()
        folder, after = run.folder, max((stage.after for stage in stages), default=0)
        boards = MetricWriter(folder.path, folder.config, folder.earlier_metrics + folder.evals, after)
        stack.callback(boards.close)
        try:
            return Loop(run, stages, resumed, boards).run()
        except Stopped as stopped:
            ending = stopped.ending()
    raise ending
