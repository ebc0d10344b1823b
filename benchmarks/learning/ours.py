"""agent_rl's GRPO, through `agent_rl.train`."""

import json
import pathlib
import tempfile

import agent_rl
from agent_rl.envs import tool_env
from benchmarks.learning import job as jobs


def rows(path: pathlib.Path) -> list[dict]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def train(job: jobs.Job, workdir: pathlib.Path) -> jobs.Result:
    # The curve comes from the run's validations. No checkpoint is chosen by them: the last one counts.
    splits = {"train": jobs.training_questions(job), "validation": jobs.questions()[job.split]}

    def tasks(split: str) -> list[agent_rl.Task]:
        return [agent_rl.Task(f"{split}-{n}", entry) for n, entry in enumerate(splits[split])]

    env = tool_env([], lambda task, _, reply: jobs.reward(reply, task.data), prompt="{question}", tasks=tasks)
    config = {
        "seed": job.seed,
        "steps": job.steps,
        "model": {"name": job.model, "dtype": job.dtype, "remat": "products"},
        "env": {"shuffle": False},
        "rollout": {
            "tasks": job.tasks,
            "group_size": job.group_size,
            "max_tokens": 128,
            "max_reply_tokens": job.reply_tokens,
        },
        "optimizer": {"learning_rate": job.learning_rate, "pack_tokens": 512},
        "eval": {"every": job.every, "max_validation_tasks": jobs.HELD_OUT, "max_test_tasks": 0},
        "records": {"keep_checkpoints": 1, "keep_episodes": job.steps, "checkpoint_every": job.steps},
    }
    splits["test"] = splits["validation"]
    untrained = {"max_validation_tasks": 0, "max_test_tasks": jobs.HELD_OUT, "temperatures": [0]}
    agent_rl.train(config | {"steps": 0, "eval": untrained}, workdir / "base", env)
    agent_rl.train(config, workdir / "run", env)

    steps = rows(workdir / "run/metrics.jsonl")
    result = jobs.Result([row["reward"] for row in steps], [row["time/step"] for row in steps])
    for path in (*workdir.glob("base/episodes/*"), *sorted(workdir.glob("run/episodes/*-validation-*"))):
        episodes = rows(path)
        result.replies[episodes[0]["step"]] = [episode["messages"][1]["content"] for episode in episodes]
    return result


if __name__ == "__main__":
    job, out = jobs.read()
    with tempfile.TemporaryDirectory() as folder:
        out.write_text(json.dumps(vars(train(job, pathlib.Path(folder)))))
