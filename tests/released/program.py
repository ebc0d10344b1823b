"""A user's program, written against the released version. It runs in the stored folder, and never changes."""

import contextlib
import io
import json
import pathlib
import subprocess
import sys
import urllib.request

import jax
import numpy as np

import agent_rl
from agent_rl import Action, Decision, End, Episode, Task, ToolCall, Turn, advantages, envs, losses
from tests.released import runs
from tests.released.envs import Doors, Vowels


def command(*words, typed="", status=0):
    line = [sys.executable, "-m", "agent_rl", *words]
    done = subprocess.run(line, input=typed, capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    return done.stdout


def formulas():
    p, o, one = np.log([0.5], dtype="float32"), np.log([0.25], dtype="float32"), np.ones(1, "float32")
    options = np.log(np.array([[0.5, 0.5]], "float32"))
    values = [
        (losses.likelihood(logp=p), np.log(2)),
        (losses.clipped_policy_gradient(p, o, one, clip_low=0.2, clip_high=0.28), -1.28),
        (losses.gspo(p, episode_log_ratio=0 * p, advantage=one), -1),
        (losses.cispo(p, old_logp=o, advantage=one), 1.28 * np.log(2)),
        (losses.truncated_importance_weight(p, sampler_logp=o, cap=1.5), 1.5),
        (losses.reverse_kl(p, p, teacher_logp=o), np.log(2) - 0.5),
        (losses.gated_distillation(o, p, sharpness=0.0), np.log(2) / 2),
        (losses.option_loss(options, target=np.array([[1.0, 0.0]]), brier_weight=0.5), np.log(2) + 0.25),
        (losses.option_kl(options, reference_logp=options), 0),
        (losses.Tokens(p, o, o, o, one > 0, o, one, one).advantage, 1),
        (advantages.centered([[0, 2]]), [[-1, 1]]),
        (advantages.group_relative([[0, 4]]), [[-1, 1]]),
        (advantages.leave_one_out([[0, 2]]), [[-2, 2]]),
        (advantages.step_relative([[0], [2]], [["a"], ["a"]], discount=0.9), [[-1], [1]]),
    ]
    for value, right in values:
        np.testing.assert_allclose(value, right, atol=1e-5)


def environments():
    from agent_rl.envs import appworld, desk, documents, sokoban

    for env in (Vowels, Doors, desk.Desk, sokoban.Sokoban):
        envs.check(env, tasks=None, kwargs=None, isolation="thread", timeout=60.0, expert=True)
    assert isinstance(Vowels(), envs.Expert) and isinstance(Vowels(), envs.TaskGenerator)
    assert isinstance(Doors(), envs.Gold) and callable(appworld.AppWorld) and callable(documents.Documents)
    door = Doors()
    task = door.tasks("train")[0]
    start = door.reset(task)
    assert door.gold(envs.DecisionState(task, start.messages), ["look", "enter"]) == "look"
    assert door.step(Action(calls=(ToolCall("look", {"door": 10}),))).observation == ["gold"]
    article = "<article><front><article-meta><title-group><article-title>Bees</article-title></title-group>"
    assert documents.score(*[f"{article}</article-meta></front></article>"] * 2) is not None
    played = command("play", "--env=tests.released.envs:Vowels", "--split=test", "--task=1", typed="A\nE\n")
    assert json.loads(played.splitlines()[-1])["success"]


def records():
    turn = Turn(decisions=[Decision("a state", "Which?", ["this", "that"])])
    episode = Episode(Task("one", {"n": 1}, family="some"), turns=[turn], end=End.DONE)
    assert Episode.from_record(json.loads(json.dumps(episode.to_record()))) == episode
    for line in pathlib.Path("collected.jsonl").read_text().splitlines():
        assert Episode.from_record(json.loads(line)).task.family == "vowels"
    found = json.loads(command("loops", "plain", "--json", "--same-observation"))
    assert found["format_version"] == 1 and found["episodes"] > 0 == found["bad_lines"]


def training():
    assert agent_rl.default_config().method == "grpo" and agent_rl.load_config("tiny", ["seed=1"]).seed == 1
    config = agent_rl.load_config("skill_sd/config.json", overrides=["skills.file=skill_sd/skills.json"])
    config.losses = ("tests.released.envs:confidence",)
    config.env.reward = "tests.released.envs:reward"
    config.grpo.advantage = "tests.released.envs:above_worst"
    config.sft.data, config.warm_start.steps = "collected.jsonl", 1
    with contextlib.redirect_stdout(io.StringIO()):
        rows = agent_rl.train(config, "mine", env=Vowels)
    assert [row["stage"] for row in rows[::2]] == ["base", "warm_start", "skill_sd"]
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:1]).reshape(1, 1, 1), ("data", "fsdp", "tensor"))
    model = agent_rl.load_model("mine", dtype="bfloat16", step="last", mesh=mesh)
    assert agent_rl.token_logprobs(model, runs.IDS).shape == (len(runs.IDS) - 1,)
    choice = agent_rl.load_chooser("chooser", "float32").choose("Go.", ["look", "finish"], "Which tool?")
    assert choice.option in choice.probabilities and choice.defer in (True, False)
    try:
        agent_rl.load_config("no such preset")
    except agent_rl.UsageError:
        return
    raise AssertionError("Bad input was accepted.")


def commands():
    command("train", "--config=lora/config.json", "--workdir=lora", "--config.steps=3")
    assert "PASS" in command("train", "--config=plain/config.json", "--check")
    tested = json.loads(command("evaluate", "--workdir=plain", "--step=last", "--json", "--out=test.jsonl"))
    assert tested["format_version"] == 1 and [row["temperature"] for row in tested["results"]] == [0.7, 0]
    command("collect", "--model=plain", "--policy=expert", "--out=expert.jsonl", "--samples=2", "--keep=0.1")
    command("compare", "--config=study.json", "--workdir=study", "--seeds=0")
    command("export", "--workdir=lora", "--out=new-adapter", "--step=last", "--adapter")
    command("report", "plain", "skill_sd", "--baseline=plain", "--out=both.html")
    command("plan", "--config=tiny", "--topology=no such chip", status=2)
    written = ("test.jsonl", "expert.jsonl", "both.html", "new-adapter/adapter_config.json")
    assert all(pathlib.Path(name).stat().st_size for name in written)


def routes():
    line = [sys.executable, "-m", "agent_rl", "serve", "--model=plain", "--host=127.0.0.1", "--port=0"]
    with subprocess.Popen(line, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = server.stdout.readline().split()[-1]
            assert json.load(urllib.request.urlopen(f"{url}/models"))["data"][0]["id"] == "plain"
            body = {"model": "plain", "messages": [{"role": "user", "content": "test 1"}], "max_tokens": 4}
            reply = json.load(urllib.request.urlopen(f"{url}/chat/completions", json.dumps(body).encode()))
            assert reply["choices"][0]["message"]["role"] == "assistant"
        finally:
            server.terminate()


if __name__ == "__main__":
    for part in (formulas, environments, records, training, commands, routes):
        part()
