import contextlib
import json
import random

import pytest

from agent_rl import Episode, Task, UsageError
from agent_rl.episode import End, Turn
from agent_rl.methods import SkillSd
from agent_rl.methods.skill_sd import prompts, writers
from agent_rl.methods.skill_sd.library import Library
from agent_rl.runs.models import load_model
from agent_rl.runs.training import train
from tests import small
from tests.fake_endpoint import FakeEndpoint, completion

SKILL = {"success_analysis": "It said hi.", "mistake_analysis": "None.", "golden_workflow": "Say hi, twice."}
LINES = "\n".join(f"{name}: {text}" for name, text in SKILL.items())


def episode(name="a", text="Greet me."):
    call = {"id": "c", "type": "function", "function": {"name": "say", "arguments": '{"word": "hi"}'}}
    messages = [
        {"role": "user", "content": text},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c", "content": "Error: say it twice"},
    ]
    tools = [{"type": "function", "function": {"name": "say", "parameters": {"properties": {"word": {}}}}}]
    task = Task(name, {"answer": "the key"}, name, "the secret")
    return Episode(task, 0, messages, tools, [Turn()], End.TURN_CAP, completion=0.5)


def collected(config, episodes, load=None):
    """The metrics and the bank after one step's episodes."""
    with contextlib.closing(Library(config.skills, writers.make_writer(config, load), [])) as library:
        for one in episodes:
            library.summarise([one], 1)
        return library.collect(2), list(library.bank)


def test_the_request_has_the_transcript_and_the_outcome_but_no_answer_key():
    (message,) = prompts.request(episode(text="{words} " + "x" * 10**6), small.config())
    for part in ("{words}", "[tools] say(word)", '[agent] say(word="hi")', "twice", "50%", "out of turns"):
        assert part in message["content"]
    assert len(message["content"]) < 5000
    assert "the key" not in message["content"] and "the secret" not in message["content"]


@pytest.mark.parametrize(
    "answer",
    [
        LINES,
        f"{LINES}\n\nI hope this helps!",
        f"{LINES}\n<record>\n[user] Greet me.",
        f"Sure!\r\n```\r\n{LINES}\r\n```",
        f"<think>\nsuccess_analysis: hm\n</think>\n{LINES}",
        "\n\n".join(
            f"{n}. **{key.replace('_', ' ').title()}:** {v}" for n, (key, v) in enumerate(SKILL.items())
        ),
        "\n".join(f"## {key}\n{text}" for key, text in SKILL.items()),
        f'Here {{"it"}} is:\n```json\n{json.dumps({"skill": SKILL}, indent=2)}\n```',
    ],
)
def test_answers_are_read_as_models_write_them(answer):
    assert prompts.read(answer, truncated=False) == SKILL


def test_an_answer_is_complete_once_it_moves_on_from_its_last_field():
    steps = f"{LINES.rpartition(': ')[0]}:\n\nDo this:\n\n1. Wave.\n\n2. Bow.\n\n"
    assert not any(prompts.is_complete(steps[:end]) for end in range(len(steps) + 1))
    assert prompts.is_complete(steps + "I")
    assert prompts.read(steps + "I", truncated=False)["golden_workflow"] == "Do this: 1. Wave. 2. Bow."


def test_babble_is_refused():
    echo = prompts.request(episode(), small.config())[0]["content"]
    for answer in (
        "",
        "I cannot.",
        LINES.rpartition("\n")[0],
        LINES + " again and again" * 9,
        echo,
        '{"a":' * 9999,
    ):
        with pytest.raises(ValueError, match="the answer"):
            prompts.read(answer, truncated=False)
    with pytest.raises(ValueError, match="token limit"):
        prompts.read(LINES, truncated=True)
    rng, words = random.Random(0), [*SKILL, ":", "\n", '{"', '"', "}", "*", " ", "null", "</think>", "x"]
    for _ in range(500):
        with contextlib.suppress(ValueError):
            assert prompts.read("".join(rng.choices(words, k=30)), truncated=False).keys() == SKILL.keys()


def test_a_slow_failing_or_babbling_endpoint_costs_only_its_skills():
    pytest.importorskip("openai", reason="install the endpoint extra")
    wrong_type = completion(json.dumps(SKILL | {"golden_workflow": 5}))
    answers = {
        "good": completion(LINES),
        "down": (500, ""),
        "babble": completion("la la"),
        "typed": wrong_type,
    }
    answers |= {"empty": completion(None), "cut": completion(LINES, "length"), "slow": None}

    def answer(request):
        name = request["messages"][0]["content"].partition("[user] ")[2].split()[0]
        return answers[name] or server.hang()

    with FakeEndpoint(answer) as server:
        settings = {"endpoint__url": server.url, "endpoint__model": "m", "endpoint__retries": 0}
        config = small.config(skills__writer="endpoint", skills__deadline=3, **settings)
        row, (skill,) = collected(config, [episode(name, name) for name in answers])
    assert (skill.key, skill.golden_workflow) == ("good", "Say hi, twice.")
    assert row["skills_dropped"] == 6 and "500" in row["skill_fault"]


def test_a_run_learns_from_an_endpoints_skills_and_stores_no_key(tmp_path, monkeypatch):
    pytest.importorskip("openai", reason="install the endpoint extra")
    monkeypatch.setenv("OPENAI_API_KEY", "sk-secret")
    answers = iter([(401, "bad key sk-secret")])
    with FakeEndpoint(lambda _: next(answers, completion(LINES))) as server:
        train(
            small.config(skills__writer="endpoint", endpoint__url=server.url, endpoint__model="m"), tmp_path
        )
    last = small.rows(tmp_path)[-1]
    assert (last["skills"], last["skills_dropped"], last["skill_share"]) == (1, 1, 1.0)
    assert not any(b"sk-secret" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())


@pytest.fixture(scope="module")
def parrot(tmp_path_factory):
    """A run whose model has learned to answer the writer's request with `LINES`."""
    folder, config = tmp_path_factory.mktemp("parrot"), small.config()
    logs = [
        [*prompts.request(episode(text=text), config), {"role": "assistant", "content": LINES}]
        for text in ("Greet me.", "Greet me now.", "Hi.", "Say something to me.")
    ]
    (folder / "logs.json").write_text(json.dumps(logs))
    settings = {"model__scratch__width": 32, "model__scratch__vocab_size": 768, "rollout__max_tokens": 512}
    settings |= {"sft__data": folder / "logs.json", "sft__batch_size": 2, "optimizer__learning_rate": 1e-2}
    train(small.config(method="sft", steps=80, **settings), folder / "run")
    return folder / "run"


@pytest.mark.slow
def test_a_local_model_writes_between_steps(parrot, tmp_path):
    train(small.config(skills__writer="local", skills__writer_model=parrot), tmp_path)
    skills = json.loads((tmp_path / "skills.json").read_text())["skills"]
    assert skills and all(SKILL.items() <= skill.items() for skill in skills)
    assert small.rows(tmp_path)[-1]["skill_share"] == 1


@pytest.mark.slow
def test_a_late_or_broken_local_model_costs_only_its_skills(parrot, monkeypatch):
    settings = {"skills__writer": "local", "skills__writer_model": parrot}
    long = episode("long", "".join(random.Random(0).choices("<|im_end|> é中", k=10**5)))
    row, bank = collected(small.config(**settings), [episode(), long], lambda: load_model(parrot))
    assert "a" in [skill.key for skill in bank] and "fit" not in row.get("skill_fault", "")
    row, bank = collected(
        small.config(**settings, skills__deadline=0), [episode()], lambda: load_model(parrot)
    )
    assert not bank and "deadline" in row["skill_fault"]

    def exhausted(sampler):
        raise RuntimeError("RESOURCE_EXHAUSTED")

    monkeypatch.setattr(writers.Engine, "advance", exhausted)
    row, bank = collected(small.config(**settings), [episode()], lambda: load_model(parrot))
    assert not bank and "RESOURCE_EXHAUSTED" in row["skill_fault"]


@pytest.mark.parametrize(("name", "message"), [("local", "skills.writer_model"), ("endpiont", "'endpoint'")])
def test_a_writer_that_cannot_work_is_refused(name, message):
    with pytest.raises(UsageError, match=message):
        writers.make_writer(SkillSd(small.config(skills__writer=name)).config, pytest.fail)
