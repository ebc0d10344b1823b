"""Does starting from mistakes remove greedy loops on the desk in fewer episodes than plain GRPO?

Usage: python -m benchmarks.mistakes START_RUN WORKDIR [EPISODES ...]

START_RUN is a run of `tiny` that loops. Both arms get the same number of episodes: those that found the
mistakes count against the arm that uses them. Nothing is tuned, and the latest weights are tested.
"""

import dataclasses
import json
import pathlib
import statistics
import sys

import agent_rl
from agent_rl import commands, presets
from agent_rl.analysis.comparison import compare
from agent_rl.data.runs import StoredRun

SEEDS = (0, 1, 2)
SEARCHED, PER_STEP = 256, 64
SETTINGS = ["warm_start.steps=0", "eval.temperatures=0", "eval.max_test_tasks=256"]
SETTINGS += ["rollout.tasks=8", "rollout.group_size=8"]


def find_mistakes(start: str, workdir: pathlib.Path) -> pathlib.Path:
    """From greedy episodes on training tasks, and on test tasks, whose mistakes only measure recovery."""
    logs, mistakes = [workdir / "train.jsonl", workdir / "test.jsonl"], workdir / "mistakes.jsonl"
    for log in logs:
        if not log.exists():
            settings = [*SETTINGS, f"env.test_tasks=split:{log.stem}", f"eval.max_test_tasks={SEARCHED}"]
            commands.main(
                ["evaluate", f"--model={start}", f"--out={log}", *(f"--config.{s}" for s in settings)]
            )
    if not mistakes.exists():
        commands.main(["loops", *map(str, logs), f"--tasks-out={mistakes}"])
    return mistakes


def main(start: str, folder: str, *budgets: str) -> None:
    workdir = pathlib.Path(folder)
    workdir.mkdir(parents=True, exist_ok=True)
    shared = [*SETTINGS, f"model.name={start}", f"env.mistakes={find_mistakes(start, workdir)}"]
    results = {}
    for budget in sorted(map(int, budgets or [768])):
        arms, recovery = {}, {}
        for arm, share, episodes in (("grpo", 0, budget), ("mistakes", 0.25, budget - SEARCHED)):
            own = [
                "eval.max_validation_tasks=0",
                f"env.mistake_share={share}",
                f"steps={episodes // PER_STEP}",
            ]
            paths = {seed: workdir / arm / f"seed_{seed}" for seed in SEEDS}
            rows = [
                agent_rl.train(presets.resolve("tiny", [*shared, *own, f"seed={seed}"]), path)[-1]
                for seed, path in paths.items()
            ]
            arms[arm] = [StoredRun(path) for path in paths.values()]
            recovery[arm] = statistics.mean(row["recovery_rate"] for row in rows)
        results[budget] = {**dataclasses.asdict(compare(arms, "grpo")), "recovery_rate": recovery}
        (workdir / "results.json").write_text(json.dumps(results, indent=2))
    print(f"The figures are in {workdir / 'results.json'}")


if __name__ == "__main__":
    main(*sys.argv[1:])
