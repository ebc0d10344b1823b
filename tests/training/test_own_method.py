"""A user's method gets the whole run, and hears of its mistakes before any model loads."""

import dataclasses
import json

import numpy as np
import pytest

import agent_rl
from agent_rl import Method, UsageError, methods
from agent_rl.commands import main
from agent_rl.data.runs import EpisodeFile, StoredRun
from agent_rl.runs.store.boards import MetricWriter
from tests import small

BRANCHING = {"method": "examples.branching:Branching", "method_kwargs__siblings": 3, "steps": 3}
HINTS = {"method": "examples.turn_hints:TurnHints", "steps": 3}
TESTED = {"eval__max_test_tasks": 2, "eval__max_validation_tasks": 2, "eval__temperatures": [0]}


def weights(run):
    return small.flat(agent_rl.load_model(run, step="last").variables)


@pytest.mark.slow
@pytest.mark.parametrize("settings", [BRANCHING, HINTS], ids=["branching", "hints"])
def test_an_example_is_evaluated_reported_and_resumed_like_any_method(tmp_path, settings):
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    stage = settings["method"].partition(":")[2].lower()
    tests = agent_rl.train(small.config(**settings | TESTED), whole)
    assert [row["stage"] for row in tests] == ["base", stage] and StoredRun(whole).results()
    assert stage in (whole / "report.html").read_text()
    agent_rl.train(small.config(**settings | TESTED | {"steps": 1}), broken)
    assert main(["train", f"--workdir={broken}", "--config.steps=3"]) == 0
    assert small.rows(broken) == small.rows(whole) and np.array_equal(weights(broken), weights(whole))

    played = [episode for _, episode in StoredRun(whole).episodes(EpisodeFile(stage, "train", 3))]
    last = small.rows(whole)[-1]
    assert {episode.weights_version for episode in played} == {2}
    if settings is HINTS:
        assert last["graded_share"] == 1 and last["teacher_kl"] > 0
        return
    assert last["branch_episodes_so_far"] == 18 and len(played) == 8 + 6
    for branch in played[8:]:
        assert len(branch.turns) == 1 and any(e.messages[:3] == branch.messages[:3] for e in played[:8])
    assert sum(episode.advantage for episode in played[8:11]) == pytest.approx(0, abs=1e-6)


def test_a_study_compares_a_users_method(tmp_path, capsys):
    base = small.config_file(tmp_path, method="grpo", steps=1, **TESTED).name
    arms = {"grpo": {}, "mine": {"method": BRANCHING["method"], "method_kwargs.siblings": 2}}
    (tmp_path / "study.json").write_text(json.dumps({"base": base, "arms": arms, "seeds": [0]}))
    assert main(["compare", f"--config={tmp_path / 'study.json'}", f"--workdir={tmp_path / 'out'}"]) == 0
    assert small.rows(tmp_path / "out/mine/seed_0")[0]["branch_episodes_so_far"] == 4
    assert "mine" in capsys.readouterr().out


class Stranger:
    pass


class NoLoss(Method):
    def label(self, groups, step): ...


class Misspelt(methods.Grpo):
    def colect(self, step): ...


class WrongArguments(methods.Grpo):
    def label(self, groups): ...


class Averages(methods.Grpo):
    def loss(self, tokens):
        return super().loss(tokens).mean()


class Undeclared(methods.Grpo):
    def loss(self, tokens):
        return tokens.extra["bonus"] * tokens.logp


class Forgets(methods.Grpo):
    def state(self):
        return {}


class Unstorable(methods.Grpo):
    def state(self):
        return {"seen": {1}}

    def restore(self, state): ...


class Untyped(methods.Grpo):
    @dataclasses.dataclass
    class Keys:
        depth = 3


class Required(methods.Grpo):
    @dataclasses.dataclass
    class Keys:
        depth: int


class OneSnapshot(methods.Grpo):
    snapshots = "old"


class SkipsInit(methods.Grpo):
    def __init__(self, config): ...


class Impatient(methods.Grpo):
    def start(self):
        print(self.run.student)


class Base(methods.Grpo):
    pass


@pytest.mark.parametrize(
    ("name", "message"),
    {
        "Stranger": "inherits from agent_rl.Method",
        "NoLoss": r"has no loss\(self, tokens\)",
        "Misspelt": "Name it collect",
        "WrongArguments": r"must have label\(self, groups, step\)",
        "Averages": "one value for each token",
        "Undeclared": "'bonus'.*signals",
        "Forgets": r"both state\(\) and restore",
        "Unstorable": "not JSON",
        "Untyped": "key depth a type",
        "Required": "key depth a default",
        "OneSnapshot": "list of plain names in snapshots",
        "SkipsInit": "super",
        "Impatient": "from collect",
        "Base": "cannot be called base",
    }.items(),
)
def test_a_broken_contract_is_named_before_any_model_loads(tmp_path, name, message):
    with pytest.raises(UsageError, match=message):
        agent_rl.train(
            small.config(method=f"{__name__}:{name}", model__name=tmp_path / "no"), tmp_path / "run"
        )
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"method_kwargs__sibling": 2}, "Did you mean 'method_kwargs.siblings'"),
        ({"method_kwargs__siblings": "many"}, "method_kwargs.siblings should be a valid integer"),
        ({"method": "grpo"}, "Unknown key 'method_kwargs.siblings'"),
    ],
)
def test_its_keys_are_checked(tmp_path, flags, message):
    with pytest.raises(UsageError, match=message):
        agent_rl.train(small.config(**BRANCHING | flags), tmp_path)


class FailsInReview(methods.Grpo):
    def review(self, batch, logp, step):
        if step == 2:
            raise ZeroDivisionError


def test_a_hook_that_raises_loses_no_finished_step(tmp_path):
    with pytest.raises(ZeroDivisionError):
        agent_rl.train(small.config(method=f"{__name__}:FailsInReview", steps=3), tmp_path)
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["failsinreview-000001"]


@pytest.mark.parametrize(
    ("changes", "warning"),
    [
        ({"method": "grpo", "teacher__model": "gpt"}, "teacher.model has no effect"),
        ({"method": "grpo", "grpo__objective": "cispo"}, "has the gradient of clip"),
    ],
)
def test_a_key_without_effect_is_named(tmp_path, capsys, changes, warning):
    agent_rl.train(small.config(steps=0, **changes), tmp_path)
    assert warning in " ".join(capsys.readouterr().out.split())


def over_advantage(tokens):
    return tokens.logp / tokens.advantage


def test_a_users_loss_is_not_computed_in_the_warm_start(tmp_path):
    agent_rl.train(
        small.config(steps=0, warm_start__steps=1, losses=[f"{__name__}:over_advantage"]), tmp_path
    )
    assert small.rows(tmp_path)[0]["updates"] == 1


class NoExpert:
    tasks, reset, step = small.Letters.tasks, small.Letters.reset, small.Letters.step


def test_a_skipped_warm_start_shifts_no_curve_and_a_presets_arguments_stay_behind(tmp_path, monkeypatch):
    steps, scalars = [], MetricWriter._scalars
    monkeypatch.setattr(MetricWriter, "_scalars", lambda *given: steps.append(scalars(*given)) or steps[-1])
    kwargs = agent_rl.load_config("sokoban_tiny").env.kwargs.to_dict()
    agent_rl.train(
        small.config(method="grpo", steps=1, warm_start__steps=5, env__kwargs=kwargs), tmp_path, NoExpert
    )
    assert kwargs and [step for step, _ in steps] == [1]


class Counting(methods.Sft):
    count = 0

    def collect(self, step):
        self.count += 1
        self.run.log(count=self.count)
        return super().collect(step)

    def state(self):
        return {"count": self.count}

    def restore(self, state):
        self.count = state["count"]


def test_a_state_outlasts_a_stop_at_the_end_of_the_warm_start(tmp_path):
    for steps in (0, 2):
        config = small.config(method=f"{__name__}:Counting", warm_start__steps=2, steps=steps)
        agent_rl.train(config, tmp_path)
    assert [row["count"] for row in small.rows(tmp_path)] == [1, 2, 3, 4]


class Wordy(methods.Grpo):
    def vocabulary(self):
        return ["train again"], ["xylophone"]


asked = []


def counted_reward(episode):
    asked.append(episode.temperature)
    return episode.completion


def test_a_run_uses_its_methods_words_keeps_its_syntax_and_grades_no_demonstration(tmp_path):
    keys = {"warm_start__steps": 1, "steps": 0, "env__reward": f"{__name__}:counted_reward"}
    agent_rl.train(small.config(method=f"{__name__}:Wordy", model__tool_syntax="json_list", **keys), tmp_path)
    stored, plain = (agent_rl.load_model(tmp_path, tool_syntax=syntax).chat for syntax in (None, "auto"))
    tools, opening = [{"type": "function", "function": {"name": "f"}}], [{"role": "user", "content": "Go"}]
    assert stored.transcript(tools).prompt(opening) != plain.transcript(tools).prompt(opening)
    assert len(stored.encode_text("xylophone")) == 1 and not asked


def test_what_is_no_limit_of_an_episode_is_refused():
    with pytest.raises(UsageError, match="temperature is no limit"):
        agent_rl.Environments(small.Letters, temperature=0.1)


def test_rewards_that_differ_by_rounding_are_flat():
    group = [
        agent_rl.Episode(agent_rl.Task("t"), turns=[agent_rl.Turn()], reward=r) for r in (0.3, 0.1 + 0.2)
    ]
    assert methods.Grpo(small.config(method="grpo")).is_flat(group)
