"""Made-up conversations and run folders."""

import json
import random
import re

from agent_rl.analysis.statistics import summarize
from agent_rl.episode import Action, End, Episode, Task, ToolCall, Turn


def conversation(*exchanges):
    """Each exchange is (action, observation). An action is plain text or a `ToolCall`."""
    messages = [{"role": "user", "content": "Refund order 17 if it has not shipped."}]
    for turn, (action, observation) in enumerate(exchanges):
        is_text = isinstance(action, str)
        messages.append((Action(action) if is_text else Action(calls=(action,))).to_message(turn))
        messages.append({"role": "user" if is_text else "tool", "content": observation})
    return messages


def episode(task, success, *, looped=False, graded=False, sibling=0):
    look = (ToolCall("get_order", {"id": 17}), '{"id": 17, "status": "paid"}')
    ending = [(ToolCall("refund", {"id": 17 if success else 71}), "Done." if success else "No such order.")]
    messages = conversation(look, *ending * (6 if looped else 1))
    made = Episode(Task(task), sibling, messages, end=End.TURN_CAP if looped else End.DONE, success=success)
    made.reward = made.completion = 1.0 if success else 0.5
    made.turns = [Turn() for message in messages if message["role"] == "assistant"]
    if graded:
        made.teacher_text = "Look the order up first."
        for turn, (action, _) in zip(made.turns, made.exchanges(), strict=True):
            turn.pieces = re.findall(r"\w+|\W", str(action.calls[0]))
            turn.teacher_gaps = [{"17": 1.5, "71": -3.0}.get(piece, 0.0) for piece in turn.pieces]
    return made


def append(path, *rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)


def start_run(folder, method="grpo", seed=0, steps=4, **more):
    config = {
        "method": method,
        "seed": seed,
        "steps": steps,
        "model": {"name": "tiny"},
        "env": {"name": "desk"},
    }
    append(
        folder / "config.json", {"format_version": 1, "config": config | more, "versions": {"jax": "0.10"}}
    )
    return folder


def record(folder, episodes, stage="grpo", split="test", step=4, temperature=0.0):
    place = {"stage": stage, "step": step, "split": split, "temperature": temperature}
    append(folder / f"episodes/{stage}-{split}-{step:06d}.jsonl", *(e.to_record() | place for e in episodes))
    if split != "train":
        append(folder / "evals.jsonl", place | summarize(episodes))


def write_run(folder, method="grpo", seed=0, steps=4, tasks=12, final=0.8):
    """A run whose chance of success climbs from 0.2 to `final`."""
    draw = random.Random(f"{method} {seed}")

    def play(step, graded=False):
        outcomes = [draw.random() < 0.2 + (final - 0.2) * step / steps for _ in range(tasks)]
        return [
            episode(f"order-{i}", won, looped=not won and i % 2 == 0, graded=graded)
            for i, won in enumerate(outcomes)
        ]

    start_run(folder, method, seed, steps)
    for temperature in (0.7, 0.0):
        for split in ("validation", "test"):
            record(folder, play(0), "base", split, 0, temperature)
    for step in range(1, steps + 1):
        episodes = play(step, graded=method == "skill_sd")
        row = {"stage": method, "step": step, "loss": 1 / step, "teacher_lift": None, "time/step": 2.0}
        append(folder / "metrics.jsonl", row | summarize(episodes))
    record(folder, episodes, method, "train", steps, 1.0)
    for temperature in (0.7, 0.0):
        record(folder, play(steps // 2), method, "validation", steps // 2, temperature)
        for split in ("validation", "test"):
            record(folder, play(steps), method, split, steps, temperature)
    if method == "skill_sd":
        texts = {"success_analysis": "Looked first.", "mistake_analysis": "Swapped two digits."}
        skill = {"key": "refunds", **texts, "golden_workflow": "get_order, refund", "step": 2, "uses": 3}
        append(folder / "skills.json", {"format_version": 1, "skills": [skill | {"mean_reward": 0.75}]})
    return folder
