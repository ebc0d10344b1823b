"""Routes of solved episodes, the methods that use them, and a moving teacher."""

import types

import numpy as np
import pytest

import agent_rl
from agent_rl import Episode, Start, Step, Task, Turn
from agent_rl.data import storage
from agent_rl.data.runs import EpisodeFile, StoredRun
from agent_rl.methods import Grpo
from agent_rl.methods.routes.memory import Routes
from agent_rl.methods.routes.practice import route_practice
from agent_rl.methods.routes.rivals import Replay, RouteLabels
from agent_rl.runs.store.checkpoints import CheckpointId, Checkpoints
from tests import small


def walk(path, success=True, task="t", keyed=True):
    """An episode through the states named by the letters of `path`. Its last letter is no turn."""
    messages, turns = [], []
    for here, there in zip(path, path[1:], strict=False):
        messages += [{"role": "user", "content": here}, {"role": "assistant", "content": f"to {there}"}]
        key = here if keyed else None
        turns.append(Turn(state_key=key, context=[ord(here)], starts_segment=not turns, tokens=[ord(there)]))
    return Episode(
        Task(task), 0, messages, turns=turns, success=success, reward=float(success), temperature=1.0
    )


def texts(routes, episode):
    return [route and "".join(move["text"][-1] for move in route) for route in routes.shortest(episode)]


def test_the_shortest_route_joins_several_episodes_and_skips_their_detours():
    routes = Routes(100)
    routes.add([walk("abbcdeZ"), walk("xdZ"), walk("aZ", success=False), walk("aZ", task="other")])
    assert texts(routes, walk("aqced", success=False)) == ["bcdZ", None, "dZ", "Z"]


def test_without_state_keys_equal_histories_are_equal_states():
    routes = Routes(100)
    routes.add([walk("abcZ", keyed=False)])
    assert texts(routes, walk("abqc", False, keyed=False)) == ["bcZ", "cZ", None]
    assert texts(routes, walk("aqbc", False, keyed=False)) == ["bcZ", None, None]


def test_the_task_played_longest_ago_is_forgotten_first():
    routes = Routes(4)
    for task, success in (("one", True), ("two", True), ("one", False), ("three", True), ("three", False)):
        routes.add([walk("abZ", success, task)])
    assert list(routes.tasks) == ["one", "three"]


def labelled(cls, *steps, **changes):
    method = cls(small.config(method="grpo", **changes))
    method.run = types.SimpleNamespace(log=lambda **_: None)
    return [method.label([group], step) for step, group in enumerate(steps, 1)][-1]


def test_replay_imitates_the_shortest_solution_so_far():
    lost = [walk("abq", False), walk("aq", False)]
    batch = labelled(Replay, [walk("abcZ"), walk("abZ")], lost, routes__imitation=0.5)
    assert [turn.tokens for turn in batch.episodes[-1].turns] == [[ord("b")], [ord("Z")]]
    assert batch.advantage.tolist() == [0, 0, 0, 0.5, 0.5]


def test_labels_are_the_routes_next_action_after_the_students_own_history():
    batch = labelled(RouteLabels, [walk("abZ"), walk("aqbr", False)])
    shown = [bytes(segment.ids.tolist()).decode() for segment in batch.segments([3])]
    assert shown == ["ab", "aqqbbZ"] and batch.advantage.tolist() == pytest.approx(
        [1, 1, -1, -1, -1, 1, 1, 1, 1], 1e-4
    )


def test_practice_teaches_the_first_move_of_whatever_route_a_turn_is_shown():
    episodes = [walk("abcZ"), walk("xyZ"), walk("a")] * 20
    episodes[0].turns[1].tokens = []  # A masked reply is never a target.

    def practised(share):
        found = route_practice(episodes, share, np.random.default_rng(0), lambda i, t: i + [*t.encode()])
        return [(*bytes(e.turns[0].context).decode().split("Worked"), e.turns[0].tokens) for e in found]

    turns = practised(1)
    assert [history for history, *_ in turns] == ["a", "abb", "abbc", "x", "xyy"] * 20
    assert all(shown.split("Workflow: to ")[1][0] == bytes(tokens).decode() for _, shown, tokens in turns)
    assert {bytes(tokens) for history, _, tokens in turns if history == "a"} == {b"b", b"y", b"Z"}
    assert 15 < len(practised(0.3)) < 45


def test_practice_adds_to_a_supervised_step_and_takes_nothing_from_it(tmp_path):
    rows = []
    for share in (0, 1):
        agent_rl.train(small.config(method="sft", steps=1, sft__route_share=share), tmp_path / str(share))
        rows.append(small.rows(tmp_path / str(share))[-1])
    assert rows[0]["episodes"] == rows[1]["episodes"]
    assert rows[1]["action_tokens"] > 1.5 * rows[0]["action_tokens"]


def test_a_turn_that_met_an_error_is_behind_the_others_of_its_group():
    group = [walk("abZ"), walk("abZ")]
    group[1].messages[2]["content"] = "Error: no such move"
    batch = labelled(Grpo, group, grpo__invalid_penalty=0.1, grpo__advantage="centered")
    assert batch.advantage.tolist() == pytest.approx([0.025, 0.025, -0.075, 0.025])


class Odd(small.Letters):
    """A random model solves it about half of the time."""

    def reset(self, task):
        self.turn = 0
        return Start([{"role": "user", "content": task.data["text"]}], state_key="0")

    def step(self, action):
        self.turn += 1
        return Step(
            "again",
            self.turn == 2,
            state_key=str(self.turn),
            success=len(action.text) % 2 == 1,
            completion=len(action.text) % 2,
        )


@pytest.mark.parametrize(
    "changes",
    [
        {
            "method": "route_sd",
            "teacher__term": "exact_forward_kl",
            "teacher__decay": 0.5,
            "teacher__probe_every": 1,
        },
        pytest.param({"method": "route_labels"}, marks=pytest.mark.slow),
        pytest.param({"method": "replay"}, marks=pytest.mark.slow),
        pytest.param(
            {"method": "skill_sd", "skills__pick": "episode", "teacher__term": "exact_js"},
            marks=pytest.mark.slow,
        ),
    ],
    ids=lambda changes: changes["method"],
)
def test_it_learns_and_resumes_exactly(tmp_path, changes):
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    agent_rl.train(small.config(steps=4, **changes), whole, Odd)
    for steps in (2, 4):
        agent_rl.train(small.config(steps=steps, **changes), broken, Odd)
    end, rows = CheckpointId(changes["method"], 4), small.rows(whole)
    states = [Checkpoints(storage.absolute(run)).state(end) for run in (whole, broken)]
    assert rows == small.rows(broken) and states[0] == states[1]
    assert all(row["episodes"] == 8 and row["updates"] == 1 for row in rows[1:])
    assert len(list(StoredRun(whole).episodes(EpisodeFile(end.stage, "train", 4)))) == 8
    if changes["method"] == "route_sd":
        assert states[0]["snapshots"] == {"teacher": 3} and "teacher_hinted_reward" in rows[-1]
        assert 0 < rows[-1]["graded_share"] <= 1 and rows[-1]["teacher_kl"] > 0


class Deaf(Odd):
    def step(self, action):
        return Step(done=True, success=False, reward=0.0)


def test_a_teacher_that_gains_nothing_from_its_hints_is_reported(tmp_path, capsys):
    agent_rl.train(small.config(method="opsd", steps=3, teacher__probe_every=1), tmp_path, Deaf)
    assert "no better with a hint" in " ".join(capsys.readouterr().out.split())
