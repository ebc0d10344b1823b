"""verifiers' v1 environments as a harness: `env.harness=agent_rl.envs.verifiers:run`."""

from collections.abc import Mapping
from typing import Any

from agent_rl.envs import adapting
from agent_rl.episode import Task
from agent_rl.errors import UsageError, missing_extra


def _served(taskset: str, config: Mapping[str, Any] | None, overrides: Mapping[str, Any] | None) -> Any:
    try:
        from agent_rl.envs.verifiers import served
    except ImportError as error:
        raise missing_extra(f"verifiers ({error})", "verifiers") from error
    config = config or {}
    return served.get(
        {**config, "taskset": {**config.get("taskset", {}), **(overrides or {}), "id": taskset}}
    )


def run(
    task: Task,
    base_url: str,
    taskset: str,
    config: Mapping[str, Any] | None = None,
    splits: Mapping[str, Mapping[str, Any]] | None = None,
    max_tasks: int | None = None,
    success_reward: float = 1.0,
) -> dict[str, Any]:
    """Lets verifiers play and score one episode.

    Args:
        taskset: The id of an installed taskset.
        config: What verifiers takes as its `[env]` block.
        splits: For `train`, `validation` or `test`, the keys of the taskset's config that select it.
        max_tasks: The most tasks to take for a split. An endless taskset needs it.
        success_reward: The reward that counts as success.
    """
    split, _, index = task.id.rpartition("/")
    reward, metrics = _served(taskset, config, (splits or {}).get(split)).play(int(index), base_url)
    end = adapting.Score(success_reward).step("", reward, True, {})
    return {"reward": reward, "success": end.success, "completion": end.completion, "metrics": metrics}


def _tasks(
    split: str,
    taskset: str,
    config: Mapping[str, Any] | None = None,
    splits: Mapping[str, Mapping[str, Any]] | None = None,
    max_tasks: int | None = None,
    success_reward: float = 1.0,
) -> list[Task]:
    adapting.Score(success_reward)
    if split != "train" and split not in (splits or {}):
        raise UsageError(
            f"The taskset has no {split} tasks of its own. Set env.held_out, or env.kwargs.splits."
        )
    found = _served(taskset, config, (splits or {}).get(split)).data(max_tasks)
    return [Task(f"{split}/{index}", data, taskset) for index, data in enumerate(found)]


run.tasks = _tasks  # type: ignore[attr-defined]
