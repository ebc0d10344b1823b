"""Reward functions: how they are called, summed and failed."""

import asyncio
import functools
import json
import operator
import signal
import threading
import time

import jax.numpy as jnp
import numpy as np
import pytest

from agent_rl import Action, End, Start, Step, Task, Turn, UsageError
from agent_rl.analysis.statistics import summarize
from agent_rl.envs import tool_env
from agent_rl.envs.prompts import Prompts
from agent_rl.learning.speed import meter
from agent_rl.rollout.environments import Environments
from agent_rl.rollout.policies import Agent, Job, Policy
from tests import small

SUM = {"prompt": "2 + 2?", "answer": "4"}
CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "2 + 2?"}]


class Saying(Policy, Agent):
    """Sibling n gives reply n: a text, or an action with its turn."""

    def __init__(self, *replies):
        self.replies = replies

    def agent(self, job, tools, session):
        return Saying(self.replies[job.sibling])

    def act(self, messages, asked=None):
        yield from ()
        reply = self.replies[0]
        return (Action(reply), Turn(tokens=[7, 8])) if isinstance(reply, str) else reply


def play(reward, *replies, data=SUM, env="prompts", config=None, **options):
    task = data if isinstance(data, Task) else Task("t", data)
    with Environments(env, reward=reward, **options) as envs:
        if config:
            envs.rewards.configure(config)
        envs.rewards.check([task])
        return envs.play([Job(task, n) for n in range(len(replies))], Saying(*replies), spare=True)


def rewards(*arguments, **keywords):
    return [episode.error or episode.reward for episode in play(*arguments, **keywords)]


def right(reply, answer):
    return reply == answer


async def length(reply):
    await asyncio.sleep(0)
    return {"score": 1000 * len(reply), "words": len(reply.split()), "note": "text is not logged"}


def test_rewards_of_any_scale_are_weighed_and_each_is_logged():
    won, lost = episodes = play([right, length], "4", "a b", reward_weights=[2, -0.5])
    assert (won.reward, won.success, lost.reward, lost.success) == (-498, True, -1500, False)
    assert lost.rewards == {"right": 0, "length": 3000, "length/words": 2}
    summary = summarize([type(e).from_record(json.loads(json.dumps(e.to_record()))) for e in episodes])
    assert [summary[f"reward{key}"] for key in ("", "/right", "/length")] == [-999, 0.5, 2000]


def test_rewards_take_their_names_from_keys_functions_or_flags():
    here = "tests.rollout.test_rewards"
    forms = {
        ("a", "b"): {"a": right, "b": f"{here}:right"},
        ("right", "env"): f"{here}:right, env",
        ("right", "lambda_1", "lambda_2"): [functools.partial(right), lambda e: 1, lambda e: 2],
    }
    for names, reward in forms.items():
        assert tuple(play(reward, "4")[0].rewards) == names


@pytest.mark.parametrize(
    ("reward", "options", "message"),
    [
        (lambda reply, solution: 1, {}, "takes 'solution', which no task has.*reply.*answer"),
        (lambda completion, answer: 1, {}, "would see nothing of the episode"),
        ([right], {"reward_weights": [1, 2]}, "has 2 weights, and the rewards are: right"),
        ([right], {"reward_weights": [np.inf]}, "weights should be a finite number"),
        ([3], {}, "must be a function"),
        ({"a/b": right}, {}, "must be one word"),
        ("<given>:gone", {}, "belongs to the script or notebook"),
    ],
)
def test_a_reward_that_cannot_work_is_refused_before_any_play(reward, options, message):
    with pytest.raises(UsageError, match=message):
        play(reward, **options)


class Paying(Prompts):
    def step(self, action):
        return Step(done=True, reward=5, completion=0.5, metrics={"own": 1})


def test_a_function_of_the_episode_has_any_form_and_what_it_writes_is_kept():
    def noting(episode, answer=3):
        episode.metrics["noted"] = answer
        return episode.reward

    forms = [noting, "env", lambda x: x.reward, lambda *args: args[0].reward, operator.attrgetter("reward")]
    (episode,) = play(forms, "4", env=lambda: Paying())
    assert (episode.reward, episode.completion, episode.metrics) == (25, 0.5, {"own": 1, "noted": 3})


@pytest.mark.parametrize("one", [np.True_, np.float32(1), np.array(1), jnp.array(True), jnp.bfloat16(1)])
def test_scalars_of_numpy_and_jax_are_numbers(one):
    class Scalars(Prompts):
        def step(self, action):
            return Step(done=one == 1, reward=one, completion=one, success=one == 1, metrics={"m": one})

    assert rewards(lambda reply: one, "x") == [1]
    (episode,) = play(None, "x", env=Scalars)
    assert json.dumps([episode.reward, episode.success, episode.metrics]) == '[1.0, true, {"m": 1.0}]'
    assert play(None, "x", env=tool_env([], lambda *_: one))[0].success


def test_rewards_run_at_once_and_are_timed():
    everyone = threading.Barrier(8, timeout=10)
    meter.restart()

    def slow(reply):
        time.sleep(0.2)
        return everyone.wait()

    assert sorted(rewards(slow, *"abcdefgh")) == [*range(8)] and meter.seconds["environments"] >= 0.2


def test_an_exception_a_hang_or_no_number_fails_that_episode_alone():
    released = threading.Event()

    def shaky(reply):
        return released.wait() if reply == "hang" else eval(reply)

    episodes = play(shaky, "2", "1 / 0", "hang", "None", "np.nan", "'1'", "1e200", "[1]", timeout=0.5)
    released.set()
    assert episodes[0].reward == 2 and summarize(episodes)["failed"] == 7
    causes = ["raised ZeroDivisionError", "within env.timeout=0.5 s", *["must be a finite number"] * 5]
    for episode, cause in zip(episodes[1:], causes, strict=True):
        assert episode.error.startswith("The reward shaky") and cause in episode.error


def test_in_a_process_a_reward_that_holds_the_interpreter_is_killed():
    def spinning(reply):
        return 10**10 ** int(reply) > 0

    found = rewards(spinning, "10", "1", timeout=1, config=small.config(rewards__isolation="process"))
    assert "gave no answer" in found[0] and found[1] == 1


def test_a_reward_that_sets_an_alarm_moves_to_where_that_works(caplog):
    def alarmed(reply, answer):
        try:
            signal.signal(signal.SIGALRM, lambda *_: 1 / 0)
            signal.setitimer(signal.ITIMER_REAL, 0.2)
            time.sleep(60 * (reply == "slow"))
            return reply == answer
        except Exception:
            return -1
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)

    assert rewards(alarmed, "4", "5", "slow") == [1, 0, -1] and not caplog.records


def test_a_function_of_trl_gets_lists_and_may_pass_with_none():
    seen = []

    def trl(prompts, completions, answer, other_column, **kwargs):
        seen.append((prompts, completions, answer, other_column, kwargs["completion_ids"], kwargs["id"]))
        return [3.0, None]

    def both(data):
        with Environments("prompts", reward=[trl, lambda episodes: np.array([1, 1])]) as envs:
            return envs.play([Job(Task("t", data), n) for n in range(2)], Saying("4", "5"))

    assert [episode.rewards for episode in both(SUM)] == [{"trl": 3, "lambda": 1}, {"lambda": 1}]
    assert seen[0] == (["2 + 2?"] * 2, ["4", "5"], ["4"] * 2, [None] * 2, [[7, 8]] * 2, ["t"] * 2)
    both(SUM | {"prompt": CHAT})
    assert seen[1][:2] == ([CHAT] * 2, [[{"role": "assistant", "content": text}] for text in "45"])
    assert rewards(lambda completions: [None, 2], "a", "b") == ["Every reward gave None: lambda", 2]
    assert "must be a list of 2" in rewards(lambda completions: [1], "a", "b")[0]


@pytest.mark.slow
def test_the_reward_functions_of_trl_and_math_verify_work_as_they_are():
    trl, math_verify = pytest.importorskip("trl.rewards"), pytest.importorskip("math_verify")
    data = {"prompt": CHAT, "solution": r"\frac{1}{3}"}
    thought = Action(r"\boxed{\frac{1}{3}}", reasoning="Hm."), Turn(tokens=[1] * 3)
    cut = Action(reasoning="Hm, hm"), Turn(truncated=True, tokens=[1] * 9)

    def verified(reply, solution):
        return math_verify.verify(math_verify.parse(f"${solution}$"), math_verify.parse(reply))

    functions = [
        trl.accuracy_reward,
        trl.think_format_reward,
        trl.get_soft_overlong_punishment(10, 2),
        verified,
    ]
    episodes = play(functions, thought, r"\boxed{\frac{1}{2}}", cut, data=data)
    assert [[*e.rewards.values()] for e in episodes] == [[1, 1, 0, 1], [0, 0, 0, 0], [0, 0, -0.5, 0]]


def test_a_row_and_a_function_of_verl_work_as_they_are():
    def compute_score(data_source, solution_str, ground_truth, extra_info=None, score=2.0):
        assert (data_source, extra_info) == ("legs", {"index": 3})
        return {"score": score * (solution_str == ground_truth), "acc": solution_str == ground_truth}

    row = {"data_source": "legs", "prompt": CHAT, "extra_info": {"index": 3}, "score": 99}
    row["reward_model"] = {"style": "rule", "ground_truth": "6"}
    won, lost = play(compute_score, "6", "5", data=row)
    assert (won.rewards, lost.reward) == ({"compute_score": 2, "compute_score/acc": 1}, 0)


@pytest.mark.parametrize("env", [Prompts, tool_env([], lambda *_: 1)])
def test_a_prompt_of_messages_stays_messages(env):
    parts = [{"role": "user", "content": [{"type": "text", "text": "2 + 2?"}], "name": None}]
    assert env().reset(Task("t", {"prompt": CHAT})).messages == CHAT
    assert env().reset(Task("t", {"prompt": parts})).messages == CHAT[1:]


def test_the_system_message_and_the_format_string_are_applied_or_refused():
    def opened(data, *arguments):
        return Prompts(*arguments).reset(Task("t", data))

    assert opened({"a": 2}, "{a} + {a}?", "Be brief.") == Start(CHAT)
    assert (
        opened({"q": CHAT}, "{q}", "Be long.") == opened({"q": CHAT[1:]}, "{q}", "Be brief.") == Start(CHAT)
    )
    refused = {
        "cannot go inside a text": ({"prompt": CHAT}, "Solve {prompt}"),
        "ends with the assistant's reply": ({"prompt": [*CHAT, {"role": "assistant", "content": "4"}]},),
        "whose role is one of": ({"prompt": [{"from": "human", "value": "hi"}]},),
        "is empty": ({"prompt": None},),
        "needs the field 'prompt', and task 't' has question": ({"question": "?"},),
        "names no field": (SUM, "question"),
    }
    for message, arguments in refused.items():
        with pytest.raises(UsageError, match=message):
            opened(*arguments)


@pytest.mark.parametrize("is_capped", [False, True])
def test_a_reply_that_is_cut_can_count_as_capped(is_capped):
    cut = Action("4"), Turn(truncated=True, tokens=[1, 2])
    options = {"max_reply_tokens": 2, "capped": "zero", "cut_is_capped": is_capped}
    episodes = play(right, "4", cut, **options)
    second = (End.TOKEN_CAP, 0) if is_capped else (End.DONE, 1)
    assert [(episode.end, episode.reward) for episode in episodes] == [(End.DONE, 1), second]
    assert summarize(episodes)["truncated_replies"] == 0.5
