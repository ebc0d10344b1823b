import re

import agent_rl
from agent_rl.commands import main
from agent_rl.runs import display
from tests import small


def test_each_test_is_shown_when_it_is_known_and_evaluations_show_progress(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(display, "_SECONDS_BETWEEN_LINES", 0)
    sizes = {"eval__max_validation_tasks": 2, "eval__max_test_tasks": 3, "warm_start__steps": 1}
    rows = agent_rl.train(small.config(method="grpo", steps=1, **sizes), tmp_path)
    out = capsys.readouterr().out
    greedy = {row["stage"]: row for row in rows if row["temperature"] == 0}
    said = [
        f"Test of {stage}, greedy: success {row['success']:.0%}, reward {row['reward']:.3f}"
        for stage, row in greedy.items()
    ]
    order = ["test 0/6 episodes", said[0], "warm_start 1/1", "validation 2/2", said[1], "grpo 1/1", said[2]]
    assert re.search(".*".join(map(re.escape, order)), out, re.DOTALL)

    assert main(["evaluate", f"--model={tmp_path}", "--json"]) == 0
    out, err = capsys.readouterr()
    assert "test 6/6 episodes" in err and out.startswith("{") and out.count("\n") == 1
