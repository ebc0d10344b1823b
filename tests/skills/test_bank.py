import dataclasses
import itertools
import json
import math
import threading

import numpy as np
import pytest

from agent_rl import Action, End, Episode, Task, ToolCall, Turn, UsageError
from agent_rl.config import SkillsConfig
from agent_rl.data.skills import Skill, read_skills, to_document
from agent_rl.methods import opd
from agent_rl.methods.skill_sd import builtin, measures
from agent_rl.methods.skill_sd.bank import Bank, credit
from agent_rl.methods.skill_sd.library import Library
from agent_rl.methods.skill_sd.writers import FunctionWriter
from agent_rl.rollout import history

FIELDS = {"success_analysis": "é", "mistake_analysis": "b", "golden_workflow": "c"}


def skill(name, step=1, key="t", **record):
    return Skill(key, "", "", name, step, **record)


def episode(*exchanges, **outcome):
    task = Task("t", {"answer": "SECRET"}, "orders", "SECRET")
    tools = [
        {"type": "function", "function": {"name": name}} for name in ("find", "ship", "unlock", "refund")
    ]
    result = Episode(task, messages=[{"role": "user", "content": "Ship it."}], tools=tools, **outcome)
    for index, (name, answer) in enumerate(exchanges):
        reply = Action(calls=(ToolCall(name, {"id": 7}),)).to_message(index)
        result.messages += [reply, *history.answers(reply, answer, False, None)]
        result.turns.append(Turn(state_key="SECRET"))
    return result


LOCKED = episode(("find", "7"), ("ship", "Error: locked."), ("unlock", "OK"), ("ship", "OK"), success=True)


@pytest.mark.parametrize("seed", range(10))
def test_ucb_picks_the_highest_bound(seed):
    rng = np.random.default_rng(seed)
    skills = [skill(str(n), uses=int(rng.integers(1, 30)), mean_reward=rng.random()) for n in range(4)]
    total = sum(each.uses for each in skills)
    expected = max(skills, key=lambda s: s.mean_reward + math.sqrt(2) * math.sqrt(math.log(total) / s.uses))
    assert Bank(8, skills).pick(["t", "other"]) == [expected, None]


def test_untried_skills_go_first_and_take_turns_within_a_step():
    bank = Bank(8, [skill("a"), skill("b"), skill("good", uses=1, mean_reward=1.0)])
    assert [each.golden_workflow for each in bank.pick(["t"] * 3)] == ["b", "a", "good"]


def test_credit_keeps_the_mean():
    used = skill("a")
    for payoff in (1.0, 0.0, 0.5, 0.1):
        credit(used, payoff)
    assert (used.uses, used.mean_reward) == (4, pytest.approx(0.4))


def test_the_bank_is_bounded_by_age_and_keeps_fixed_skills_and_records():
    bank = Bank(2, [skill("fixed", 0), skill("a", 1, uses=5), skill("b", 2), skill("a", 3), skill("c", 4)])
    assert [(each.golden_workflow, each.step, each.uses) for each in bank] == [
        ("fixed", 0, 0), ("a", 3, 5), ("c", 4, 0),
    ]  # fmt: skip


def test_the_builtin_writer_names_errors_their_cures_and_loops():
    assert builtin.write(LOCKED) == {
        "success_analysis": "Solved.",
        "mistake_analysis": 'ship(id=7) gave "Error: locked", then unlock(id=7) worked.',
        "golden_workflow": "find(id=7), unlock(id=7), ship(id=7)",
    }
    assert builtin.write(LOCKED, arguments=False)["golden_workflow"] == "find, unlock, ship"
    looping = builtin.write(episode(*[("find", "7")] * 4, end=End.TURN_CAP))
    assert looping["mistake_analysis"] == "find(id=7) was repeated to no effect. Ran out of turns."
    assert looping["golden_workflow"] == ""


def test_a_call_without_an_answer_is_not_said_to_have_worked():
    unanswered = episode(("ship", "Error: locked"), ("unlock", "ok"), completion=0.5)
    del unanswered.messages[-1]
    assert "unlock" not in str(builtin.write(unanswered))


def test_half_of_a_surrogate_pair_never_reaches_the_tokenizer():
    assert Skill.from_fields("t", FIELDS | {"golden_workflow": "a\ud83d"}).golden_workflow == "a?"


def test_fidelity_counts_the_workflows_calls():
    named = skill('First find("a_b(c"), then refund(order_id=1), then send_mail. Be sure to ship.')
    assert measures.fidelity(named, LOCKED) == (3 / 4, 2 / 4)
    assert measures.fidelity(skill("Think hard."), LOCKED) is None


def test_the_expected_lift_is_the_slope_of_reward_toward_the_teacher():
    student, teacher, rewards = np.array([0.7, 0.3]), np.array([0.4, 0.6]), np.array([[0.0, 0.2], [0.5, 1.0]])

    def expected_reward(share):
        mixed = (1 - share) * student + share * teacher
        return mixed @ rewards @ mixed

    expectation = 0.0
    for group in itertools.product(itertools.product(range(2), repeat=2), repeat=3):
        gaps = [np.log(teacher / student)[list(tokens)] for tokens in group]
        expectation += student[np.ravel(group)].prod() * opd.lift([rewards[t] for t in group], gaps)
    assert expectation == pytest.approx((expected_reward(1e-4) - expected_reward(-1e-4)) / 2e-4)


def test_a_writer_gets_the_best_then_the_worst_episode_and_no_answer_key():
    seen = []
    library = Library(
        SkillsConfig(per_group=2, delay=2), FunctionWriter(lambda e: seen.append(e) or FIELDS), []
    )
    group = [dataclasses.replace(LOCKED, reward=reward) for reward in (0.5, 0.1, 0.9)]
    library.summarise([*group, dataclasses.replace(LOCKED, end=End.ENV_ERROR)], step=1)
    assert library.collect(2)["skills"] == 0 and library.collect(3)["skills"] == 1
    assert sorted(each.reward for each in seen) == [0.1, 0.9]
    assert "SECRET" not in repr(seen)


def test_with_solved_only_a_lost_group_leaves_the_earlier_skill_in_use():
    library = Library(SkillsConfig(solved_only=True, per_group=2), FunctionWriter(builtin.write), [])
    lost = dataclasses.replace(episode(("find", "7"), completion=0.5), reward=0.5)
    for step, group in enumerate([[lost, LOCKED], [lost, lost]], 1):
        library.summarise(group, step)
        row = library.collect(step + 1)
        assert (row["skills"], row["skills_dropped"]) == (1, 0)
        assert library.pick([LOCKED.task])[0].success_analysis == "Solved."


@pytest.mark.parametrize(
    ("write", "fault"),
    [
        (lambda _: 1 / 0, "ZeroDivisionError"),
        (lambda _: "Sure! Here is a skill", "malformed"),
        (lambda _: FIELDS | {"golden_workflow": 3}, "golden_workflow must be text"),
        (lambda _: threading.Event().wait(5), "deadline"),
    ],
)
def test_a_bad_writer_costs_only_its_skill(write, fault):
    library = Library(SkillsConfig(deadline=0.5), FunctionWriter(write), [])
    library.summarise([LOCKED], step=1)
    row = library.collect(2)
    assert (row["skills"], row["skills_dropped"]) == (0, 1) and fault in row["skill_fault"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_runs_skills_load_as_fixed_ones(tmp_path, encoding):
    text = json.dumps(to_document([Skill("t", **FIELDS, step=4, uses=2)]), indent=2, ensure_ascii=False)
    (tmp_path / "skills.json").write_text(text, encoding, newline="\r\n")
    assert read_skills(str(tmp_path / "skills.json")) == [Skill("t", **FIELDS)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "not valid JSON"),
        ('{"format_version": 2, "skills": []}', "Upgrade"),
        ('{"format_version": "one", "skills": []}', "whole number"),
        ("3", "list of skills"),
        (json.dumps([FIELDS]), "skill 1: it needs a key"),
        ('[{"key": "t"}]', "skill 1: success_analysis must be text"),
    ],
)
def test_a_bad_skills_file_is_refused_with_its_cause(tmp_path, text, message):
    (tmp_path / "skills.json").write_text(text)
    with pytest.raises(UsageError, match=message):
        read_skills(str(tmp_path / "skills.json"))


def test_a_bank_reads_each_skill_once_however_many_share_a_key(monkeypatch):
    read = []
    monkeypatch.setattr(Skill, "text", property(lambda self: read.append(1) or self.golden_workflow))
    bank = Bank(8, (Skill("t", "", "", str(n)) for n in range(3000)))
    assert len(list(bank)) == len(read) == 3000
