"""Does a model play better when it is shown a skill? python -m benchmarks.hints RUN [RUN ...]

Each run's model plays its validation tasks a few times, and the built-in writer summarises a solved and a
lost episode of each, where there is one. The tasks are then played afresh, with and without each kind of
hint, at the training temperature. A hint is compared with none on the tasks that have it, over all runs.
"""

import argparse
import collections
import dataclasses
import statistics
from collections.abc import Iterator

from etils import epath

from agent_rl import Sampler, seeds
from agent_rl.analysis.intervals import clustered_mean
from agent_rl.data.skills import Skill
from agent_rl.methods.skill_sd import builtin
from agent_rl.rollout.policies import Job
from agent_rl.runs.inference import Inference
from agent_rl.runs.store import folder


def outcomes(run: str, attempts: int | None, most_tasks: int | None) -> Iterator[tuple[str, str, bool, bool]]:
    """The kind of hint, the task, and its success without and with the hint."""
    config = folder.read_config(epath.Path(run))
    player = Inference(
        "model", dataclasses.replace(config, model=dataclasses.replace(config.model, name=run))
    )
    with player.envs("validation") as envs:
        room = config.teacher.max_hint_tokens
        tasks, chat = envs.tasks["validation"][:most_tasks], player.chat(config.model.thinking)

        model = dataclasses.replace(player.model(), own_chat=chat)
        sampler = Sampler(model, hint_tokens=room, **config.rollout.limits)

        def attempt(number: int, texts: dict[str, str]) -> list:
            jobs = [
                Job(
                    task,
                    number,
                    seeds.derive(config.seed, task.id, number),
                    config.rollout.temperature,
                    group,
                    chat.fitted(texts[task.id], room),
                )
                for group, task in enumerate(tasks)
                if task.id in texts
            ]
            return sampler.play(envs, jobs)

        plain = {task.id: "" for task in tasks}
        kinds = {"The privileged text": {task.id: task.privileged for task in tasks if task.privileged}}
        for number in range(1, 1 + (attempts or config.rollout.group_size)):
            for episode in attempt(number, plain):
                kind = f"The skill of a {'solved' if episode.success else 'lost'} episode"
                fields = builtin.write(episode, arguments=config.skills.per == "task")
                kinds.setdefault(kind, {})[episode.task.id] = Skill.from_fields("", fields).text
        without = {episode.task.id: episode.success for episode in attempt(0, plain)}
        for kind, texts in kinds.items():
            for episode in attempt(0, texts):
                yield kind, episode.task.id, without[episode.task.id], episode.success


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", metavar="RUN")
    parser.add_argument("--attempts", type=int, help="episodes to find a task's skills in; unset is a group")
    parser.add_argument("--max-tasks", type=int, help="validation tasks to use, at most")
    flags = parser.parse_args()
    pairs = collections.defaultdict(lambda: collections.defaultdict(list))
    for run in flags.runs:
        for kind, task, *pair in outcomes(run, flags.attempts, flags.max_tasks):
            pairs[kind][task].append(pair)
    print("| Shown | Episodes | Success without | With | Difference |\n|---|---|---|---|---|")
    for kind, by_task in sorted(pairs.items()):
        without, hinted = zip(*(pair for task in by_task.values() for pair in task), strict=True)
        gap, (low, high) = clustered_mean([[b - a for a, b in task] for task in by_task.values()], (-1, 1))
        means = " | ".join(f"{100 * statistics.mean(values):.1f}" for values in (without, hinted))
        print(
            f"| {kind} | {len(hinted)} | {means} | {100 * gap:+.1f} [{100 * low:+.1f}, {100 * high:+.1f}] |"
        )


if __name__ == "__main__":
    main()
