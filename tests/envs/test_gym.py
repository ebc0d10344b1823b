import concurrent.futures
import importlib.util
import random
import re
import string
import subprocess
import sys

import numpy as np
import pytest

from agent_rl import envs
from agent_rl.envs.gym import GymEnv
from agent_rl.episode import Action, Task
from agent_rl.errors import UsageError

GUESS = "game:GuessTheNumber-v0-easy"
TASK = Task("three", {"seed": 3})
needs_gem = pytest.mark.skipif(
    not importlib.util.find_spec("gem"), reason="pip install '.[gym]' in the checkout"
)


class Scripted:
    """Each action is the Python value that `step` returns."""

    def reset(self, seed, options=None):
        return f"{seed} {options}", {"prefix": "Before", "suffix": "After", "answer": "secret"}

    def step(self, action):
        return eval(action)


def started(task=TASK, **kwargs):
    env = GymEnv(**kwargs)
    return env, env.reset(task)


@needs_gem
def test_the_random_expert_plays_in_the_games_format_and_leaves_its_chance_alone():
    assert not hasattr(GymEnv(GUESS), "expert")
    (env, _), (twin, _) = (started(id="game:Game2048-v0-easy", random_expert=True) for _ in range(2))
    actions = []
    for _ in range(8):
        actions.append(env.expert())
        step = env.step(actions[-1])
        assert step == twin.step(actions[-1]) and not step.done
    assert len(set(actions)) > 1
    with pytest.raises(UsageError, match="needs an environment with sample_random_action"):
        started(make=Scripted, random_expert=True)[0].expert()


def test_the_opening_holds_the_prompt_and_nothing_else_from_info():
    _, start = started(Task("a", {"seed": " 5", "level": 2}), make=Scripted, instructions="Be brief.")
    assert [message["content"] for message in start.messages] == [
        "Be brief.",
        "Before\n5 {'level': 2}\nAfter",
    ]


def test_a_task_without_a_seed_is_the_same_for_siblings():
    first, again, other = (started(Task(name), make=Scripted)[1] for name in "aab")
    assert first == again != other


@pytest.mark.parametrize(
    ("rewards", "ending", "success", "completion"),
    [
        ([0.2] * 10, "True, False, {}", True, 1),
        ([0.5, 0.5], "False, True, {}", False, 0.5),
        ([-1], "True, False, {}", False, 0),
        ([-1], "True, False, {'is_success': True}", True, 1),
        ([5], "True, False, {'success': False}", False, 1),
    ],
)
def test_the_outcome_comes_from_rewards_or_info(rewards, ending, success, completion):
    env, _ = started(make=Scripted, success_reward=2)
    steps = [env.step(Action(f"'', {reward}, False, False, {{}}")) for reward in rewards]
    assert [step.reward for step in steps] == rewards and not any(step.done or step.success for step in steps)
    last = env.step(Action(f"'', 0, {ending}"))
    assert (last.done, last.success, last.completion) == (True, success, completion)


def test_episodes_do_not_share_the_global_generators():
    draw = Action("f'{random.random()} {np.random.rand()}', 0, False, False, {}")
    before = random.getstate(), np.random.get_state()[1].tolist()
    pair = [started(make=Scripted)[0] for _ in range(2)]
    python, numpy = random.Random(3), np.random.RandomState(3)
    for _ in range(3):
        assert {env.step(draw).observation for env in pair} == {f"{python.random()} {numpy.rand()}"}
    assert (random.getstate(), np.random.get_state()[1].tolist()) == before


def test_splits_share_no_seed():
    env = GymEnv(make=Scripted, train_seeds=5)
    seeds = [task.data["seed"] for split in ("train", "validation", "test") for task in env.tasks(split)]
    assert len(set(seeds)) == len(seeds) == 5 + 64 + 128


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: GymEnv(), "Give the gym environment a GEM `id`"),
        (lambda: GymEnv(make=Scripted, success_reward=0), "success_reward must be"),
        (lambda: GymEnv(make=Scripted, test_seeds=-1).tasks("test"), "test_seeds must be"),
        (lambda: started(Task("a", {"seed": -1}), make=Scripted), "seed of task 'a'"),
        (lambda: started(make=Scripted)[0].step(Action("'', 0, True, {}")), "terminated, truncated, info"),
        (lambda: started(make=Scripted)[0].step(Action("[0], 0, 0, 0, {}")), "must be text, not list"),
    ],
)
def test_mistakes_are_named(attempt, message):
    with pytest.raises(UsageError, match=message):
        attempt()


def test_without_the_extra_the_install_command_is_given(monkeypatch):
    monkeypatch.setitem(sys.modules, "gem.envs.registration", None)
    with pytest.raises(UsageError, match=r"pip install '\.\[gym\]'"):
        GymEnv(GUESS)


def test_an_environment_registered_with_gymnasium(monkeypatch):
    gymnasium = pytest.importorskip("gymnasium", reason="pip install gymnasium")

    class Echo(gymnasium.Env):
        action_space = observation_space = gymnasium.spaces.Text(9, charset=string.printable)

        def __init__(self, word):
            self.word = word

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            return self.word, {}

        def step(self, action):
            return action, np.float32(action == self.word), np.bool_(action == self.word), False, {}

    monkeypatch.setitem(gymnasium.registry, "Echo-v0", gymnasium.envs.registration.EnvSpec("Echo-v0", Echo))
    kwargs = {"id": "Echo-v0", "make": "gymnasium:make", "kwargs": {"word": "hi"}}
    envs.check("gym", kwargs=kwargs)
    assert started(**kwargs)[0].step(Action("hi")).success


@pytest.mark.slow
@needs_gem
@pytest.mark.parametrize(
    "name", [GUESS, "game:Sokoban-v0-easy", "game:Minesweeper-v0-easy", "rg:leg_counting"]
)
def test_gem_keeps_the_contract(name, caplog):
    envs.check("gym", kwargs={"id": name})
    assert not caplog.records


@pytest.mark.slow
@needs_gem
def test_bisection_wins_gems_guessing_game():
    for task in GymEnv(GUESS, train_seeds=10).tasks("train"):
        env, start = started(task, id=GUESS, kwargs={"max_turns": 5})
        low, high = map(int, re.search(r"between (\d+) and (\d+)", start.messages[0]["content"]).groups())
        while not (step := env.step(Action(rf"\boxed{{{(guess := (low + high) // 2)}}}"))).done:
            assert step.observation.endswith("\nEnter your next guess.")
            low, high = (guess + 1, high) if "higher" in step.observation else (low, guess - 1)
        assert (step.success, step.reward) == (True, 1)


@pytest.mark.slow
@needs_gem
def test_interleaved_episodes_match_gem_played_alone():
    name, move = "game:Minesweeper-v0-easy", r"\boxed{reveal 2 2}"  # The first move lays the mines.
    tasks = GymEnv(name, train_seeds=16).tasks("train")
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        games = list(pool.map(lambda task: started(task, id=name)[0], tasks))
        steps = list(pool.map(lambda env: env.step(Action(move)), games))
    assert len({step.observation for step in steps}) > 8
    for task, step in zip(tasks, steps, strict=True):
        alone = sys.modules["gem"].make(name)
        alone.reset(task.data["seed"])
        observation, reward, done, _, info = alone.step(move)
        assert (step.reward, step.done) == (reward, done) and observation.strip() in step.observation
        assert done or info["suffix"].strip() in step.observation


@pytest.mark.slow
@needs_gem
def test_a_mistyped_gem_id_gets_the_nearest():
    with pytest.raises(UsageError, match=f"Did you mean '{GUESS}'"):
        GymEnv("GuessTheNumber-v0-easy")


@pytest.mark.slow
@needs_gem
def test_gem_does_not_switch_on_logging():
    code = f"import logging, agent_rl.envs.gym as g; g.GymEnv({GUESS!r})"
    code += "; print(logging.root, logging.root.handlers)"
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert printed == "<RootLogger root (WARNING)> []\n"
