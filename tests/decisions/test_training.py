"""A chooser in the loop, in the commands, and in someone else's agent."""

import contextlib
import dataclasses
import json
import shutil

import jax
import numpy as np
import pytest
from scipy import special

import agent_rl
from agent_rl import Decision, UsageError, commands, presets
from agent_rl.chat import Chat
from agent_rl.data import decision_records
from agent_rl.learning import update
from agent_rl.learning.state import with_weights
from agent_rl.methods.decisions import teachers
from agent_rl.methods.decisions.chooser import Scorer
from agent_rl.methods.decisions.prompts import INSTRUCTION, LETTERS, Prompts, QuizPrompts, quiz_text
from agent_rl.runs import steps, studies
from agent_rl.runs.display import Display
from agent_rl.runs.setup import set_up
from tests import checkpoints, small
from tests.chat.families import make_folder
from tests.training import pod

SETTINGS = {
    "method": "decision_grpo",
    "env__name": "examples.tickets:Tickets",
    "rollout__max_turns": 4,
    "rollout__max_tokens": 256,
    "optimizer__pack_tokens": 256,
    "warm_start__steps": 4,
    "decision__states": 40,
    "decision__round_steps": 2,
    "decision__batch_size": 8,
    "decision__error_rate": 0.2,
    "decision__replay_rate": 0.5,
    "decision__gate_sweep": [0],
    "records__checkpoint_every": 1,
    "eval__max_validation_tasks": 4,
    "eval__max_test_tasks": 4,
    "eval__temperatures": [0.0],
}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("decisions") / "run"
    agent_rl.train(small.config(**SETTINGS), workdir)
    return workdir


def weights(workdir):
    return small.flat(agent_rl.load_model(workdir, step="last").variables)


def command(capsys, *words):
    status = commands.main([str(word) for word in words])
    out, err = capsys.readouterr()
    assert status == 0, err
    return out


def test_a_run_has_both_stages_beside_the_executor(run):
    tests = [row for row in small.rows(run, "evals.jsonl") if row["split"] == "test"]
    assert [row["stage"] for row in tests] == ["executor", "base", "warm_start", "decision_grpo"]
    assert tests[0]["executor_calls"] == tests[0]["turns"]
    assert all(row["executor_calls"] is not None for row in small.rows(run, "evals.jsonl"))
    assert {row["bank_questions"] for row in tests[1:]} == {
        len(decision_records.read(run / "decisions/test.jsonl"))
    }
    first, second = (decision_records.read(run / f"decisions/train-{n}.jsonl") for n in (1, 2))
    assert len(first) == len(second) == 40 and {d.actor for d in first} == {"executor"}
    assert any(d.actor == "chooser" and d.after_mistake for d in second)
    rows = small.rows(run)
    assert [row["states"] for row in rows[:4]] == [40, 40, 80, 80]
    assert rows[3]["after_mistake_share"] == np.mean([d.after_mistake for d in first + second])
    assert max(row["sampler_gap"] for row in rows[4:]) < 1e-4
    assert abs(rows[4]["reference_kl"]) < 1e-6 < rows[5]["reference_kl"]
    page = (run / "report.html").read_text()
    assert all(title in page for title in ("Reliability", "as the gate moves", "The executor alone"))


@pytest.mark.slow
def test_a_run_that_dies_in_each_stage_ends_like_an_unbroken_one(run, tmp_path, monkeypatch):
    learn, calls = steps.learn, []

    def dying(*args):
        calls.append(None)
        if len(calls) in (3, 5, 8):  # On a new round's first step, after it, and in the second stage.
            raise KeyboardInterrupt
        return learn(*args)

    monkeypatch.setattr(steps, "learn", dying)
    for _ in range(3):
        with pytest.raises(KeyboardInterrupt):
            agent_rl.train(small.config(**SETTINGS), tmp_path)
    agent_rl.train(small.config(**SETTINGS), tmp_path)
    assert np.array_equal(weights(tmp_path), weights(run))
    assert all(small.rows(tmp_path, log) == small.rows(run, log) for log in ("metrics.jsonl", "evals.jsonl"))


@pytest.fixture(scope="module")
def exported(run):
    assert commands.main(["export", f"--workdir={run}", f"--out={run.parent / 'export'}"]) == 0
    return run.parent / "export"


def option_logits(reference, prompts, decision):
    """From transformers, with the whole vocabulary and one prompt at a time."""
    torch = pytest.importorskip("torch")
    return reference(torch.tensor([prompts.ids(decision)])).logits[
        0, -1, prompts.letters[: len(decision.options)]
    ]


def test_an_export_chooses_as_transformers_does_and_keeps_its_gate(run, exported):
    result = small.rows(run, "evals.jsonl")[-1]
    reference, prompts = checkpoints.reference_model(exported), Prompts(Chat.load(exported), "", 999)
    choosers = agent_rl.load_chooser(run), agent_rl.load_chooser(exported)
    decisions = decision_records.read(run / "decisions/test.jsonl")[:5]
    for decision, batched in zip(decisions, choosers[0].score(decisions), strict=True):
        logits = option_logits(reference, prompts, decision).detach().numpy()
        np.testing.assert_allclose(batched, special.log_softmax(logits), atol=1e-4)
        expected = special.softmax(logits / result["fitted_temperature"])
        for chooser in choosers:
            choice = chooser.choose(decision.state, decision.options, decision.question)
            assert choice.probabilities == pytest.approx(
                dict(zip(decision.options, expected, strict=True)), abs=1e-4
            )
            assert choice.option == decision.options[expected.argmax()]
            assert chooser.calibration.threshold == result["threshold"]


def test_a_chooser_takes_messages_and_any_number_of_options(exported, tmp_path):
    chooser, options = agent_rl.load_chooser(exported), ["read", "finish"]
    assert chooser.choose([{"role": "user", "content": "Hi."}], options) == chooser.choose(
        "User: Hi.", options
    )
    many = chooser.choose("", list(map(str, range(54))))
    assert len(many.probabilities) == 54 and sum(many.probabilities.values()) == pytest.approx(1)
    with pytest.raises(UsageError, match="no options"):
        chooser.choose("", [])
    for state, more in ((None, {}), ("", {"question": None}), ([], {"tools": [{"name": "read"}]})):
        with pytest.raises(UsageError, match="Cannot choose"):
            chooser.choose(state, options, **more)
    shutil.copytree(exported, tmp_path, dirs_exist_ok=True)
    for threshold, defer in ((0.5, False), (1, True), (None, True)):
        (tmp_path / "chooser.json").write_text(
            json.dumps({"format_version": 1, "temperature": 9, "threshold": threshold})
        )
        assert agent_rl.load_chooser(tmp_path).choose("", options).defer is defer
    (tmp_path / "chooser.json").write_text('{"format_version": 1, "temperature": 0}')
    with pytest.raises(UsageError, match=r"chooser\.json is damaged"):
        agent_rl.load_chooser(tmp_path)


@pytest.mark.parametrize("stage", [0, 1])
def test_each_stages_loss_and_gradient_are_those_of_the_formula(run, exported, tmp_path, stage):
    torch = pytest.importorskip("torch")
    changes = {
        "model__name": exported,
        "decision__teacher": run,
        "grpo__kl": 0.5,
        "rollout__temperature": 1.5,
    }
    with contextlib.ExitStack() as stack:
        context, stages, _ = set_up(small.config(**SETTINGS | changes), tmp_path, None, Display(), stack)
        method = stages[stage].method
        context.weights.begin_stage(method.snapshots)
        if stage:  # A reference of zeros is uniform.
            zeros = jax.tree.map(lambda x: 0 * x, context.student.variables)
            context.weights.snapshots["reference"] = with_weights(context.student, zeros)
        batch = steps.labelled(method, steps.collected(method, 1), 1)
        gradient, loss, _ = update.gradient(context.student, batch, batch.counted, method.loss, 64, "none")
    reference, prompts = checkpoints.reference_model(exported), Prompts(context.chat, "", 999)
    decisions = [d for e in batch.episodes for turn in e.turns for d in turn.decisions if d.answer]
    expected, mixed = 0, 0
    for decision, advantage in zip(decisions, batch.advantage.tolist(), strict=True):
        logp = (option_logits(reference, prompts, decision) / (1.5 if stage else 1)).log_softmax(0)
        answer = decision.options.index(decision.answer)
        if stage:
            ratio = (logp[answer] - logp[answer].detach()).exp()
            expected += -ratio * advantage + 0.5 * (logp.exp() * (logp + np.log(len(logp)))).sum()
            continue
        target = torch.eye(len(logp))[answer]
        if np.argmax(decision.teacher) == answer:
            target, mixed = 0.3 * target + 0.7 * torch.tensor(decision.teacher), mixed + 1
        expected += (-target * logp + 0.5 * (logp.exp() - target) ** 2).sum()
    expected.backward()
    episodes = {np.float32(episode.advantage) for episode in batch.episodes} if stage else ()
    assert (
        set(batch.advantage) - set(episodes) if stage else mixed
    )  # The step term, or the teacher, took part.
    assert loss == pytest.approx(expected.item(), rel=1e-4)
    np.testing.assert_allclose(
        gradient["params"]["embedding"], reference.lm_head.weight.grad, atol=2e-4, rtol=1e-3
    )


def test_evaluate_repeats_the_runs_test(run, capsys):
    results = json.loads(command(capsys, "evaluate", f"--model={run}", "--json"))["results"]
    tests = [row for row in small.rows(run, "evals.jsonl") if row["split"] == "test"]
    assert [row.pop("actor") for row in results] == ["executor", "chooser"]
    assert all(ours.items() <= logged.items() for ours, logged in zip(results, tests[::3], strict=True))


def test_collected_states_train_a_chooser(run, tmp_path, capsys):
    out, flags = (
        tmp_path / "states.jsonl",
        [f"--config.decision.mistakes={run}", f"--config.decision.teacher={run}"],
    )
    said = command(capsys, "collect", f"--model={run}", f"--out={out}", "--max-tasks=8", *flags)
    decisions = decision_records.read(out)
    assert f"{np.mean([d.after_mistake for d in decisions]):.1%} follow a mistake" in said
    assert {"chooser", "script"} <= {d.actor for d in decisions} and all(d.teacher for d in decisions)

    changes = {"method": "decision_sft", "warm_start__steps": 0, "decision__data": out, "model__name": run}
    config = small.config(**SETTINGS | changes | {"eval__max_test_tasks": 0})
    agent_rl.train(config, tmp_path / "sft")
    assert [(row["states"], row["teacher_share"]) for row in small.rows(tmp_path / "sft")] == [
        (len(decisions), 1)
    ] * 2
    out.write_text(decision_records.to_line(dataclasses.replace(decisions[0], task_id="700")))
    with pytest.raises(UsageError, match="held-out task '700'"):
        agent_rl.train(config, tmp_path / "leak")
    assert not (tmp_path / "leak").exists()


def test_letters_of_several_tokens_are_passed_over_and_having_none_is_refused(exported, monkeypatch):
    chat, encode = Chat.load(exported), Chat.encode_text
    split = LETTERS[3:]
    monkeypatch.setattr(Chat, "encode_text", lambda self, text: encode(self, text) * (1 + (text in [*split])))
    assert chat.decode(Prompts(chat, "odd", 99).letters) == "ABC"
    split = LETTERS
    with pytest.raises(UsageError, match="The tokenizer of odd has no single tokens"):
        Prompts(chat, "odd", 99)


def test_a_prompt_is_its_text_in_the_template_and_a_state_stays_text(exported):
    chat, decision = Chat.load(exported), Decision("User: <|end|> Hi.", "Which?", ["a", "b c"])
    ids = Prompts(chat, "", 99).ids(decision)
    assert chat.decode(ids) == f"<|user|>{INSTRUCTION}{decision.state}\nWhich? a=A b c=B<|end|><|assistant|>"
    assert ids.count(chat.stop_ids[0]) == 1 and Prompts(chat, "", len(ids) - 1).ids(decision) is None
    quiz = QuizPrompts(chat, "", 199).ids(decision)
    assert chat.decode(quiz) == f"<|user|>{quiz_text(decision)}<|end|><|assistant|>"
    assert quiz.count(chat.stop_ids[0]) == 1


def test_a_teacher_gets_a_choosers_prompt_only_if_it_is_a_chooser(run, exported, tmp_path):
    decision, model = Decision("User: Hi.", "Which?", ["a", "b"]), agent_rl.load_model(run)

    def taught(name):
        return special.softmax(teachers.model_teacher(model, str(name), 256)([decision])[0])

    own = agent_rl.load_chooser(run).choose(decision.state, decision.options, decision.question)
    for name in (run, exported):
        assert taught(name) == pytest.approx(list(own.probabilities.values()), abs=1e-5)
    plain = shutil.copytree(exported, tmp_path / "plain", ignore=shutil.ignore_patterns("chooser.json"))
    (quizzed,) = Scorer(model, QuizPrompts(Chat.load(plain), "", 256), 256)([decision])
    assert taught(plain) == pytest.approx(special.softmax(quizzed), abs=1e-5)


@pytest.mark.slow
def test_a_real_model_scores_as_in_transformers(tmp_path):
    make_folder("smollm2", tmp_path)  # It skips if the model cannot be had.
    name, decision = (
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        Decision("User: Refund order 7.", "Which tool?", ["ship", "refund"]),
    )
    choice = agent_rl.load_chooser(name).choose(decision.state, decision.options)
    tokenizer = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(name)
    messages = [{"role": "user", "content": f"{INSTRUCTION}{decision.state}\nWhich tool? ship=A refund=B"}]
    inputs = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt", return_dict=True
    )
    logits = checkpoints.reference_model(name)(**inputs).logits[
        0, -1, tokenizer.convert_tokens_to_ids(["A", "B"])
    ]
    assert list(choice.probabilities.values()) == pytest.approx(logits.softmax(0).tolist(), abs=1e-3)
    assert choice.defer


@pytest.mark.slow
def test_two_hosts_agree_with_one_process(run, tmp_path):
    ended = pod.train(small.config_file(tmp_path, **SETTINGS), tmp_path / "pod", {}, {})
    assert [host.status for host in ended] == [0, 0], ended
    for ours, theirs in zip(small.rows(tmp_path / "pod"), small.rows(run), strict=True):
        assert ours["grad_norm"] == pytest.approx(theirs["grad_norm"], rel=1e-2)


def test_the_studys_arms_differ_only_in_what_they_test():
    configs = studies.resolve("visited_states", "/x/../out/", seeds=[1]).runs[1]
    arms = {name: presets.flatten(dataclasses.asdict(config)) for name, config in configs.items()}
    assert arms.pop("start")["decision.collect"] == "demonstrations"
    visited = arms.pop("visited")
    assert visited["model.name"] == "/out/start/seed_1" and visited["decision.replay_rate"] > 0
    assert {name: {key for key in own if own[key] != visited[key]} for name, own in arms.items()} == {
        "demonstrations": {"decision.collect"},
        "demonstrations_rl": {"decision.collect", "steps"},
        "visited_mixed": {"decision.teacher"},
        "visited_rl": {"steps"},
    }


@pytest.mark.slow
def test_the_study_tabulates_costs_and_its_rl_arm_equals_a_run_on_its_own(tmp_path, capsys):
    config = small.config(**SETTINGS)
    shipped = presets.read(str(studies.study_files()["visited_states"]))
    sizes = {
        "steps": config.steps,
        "warm_start.steps": SETTINGS["warm_start__steps"],
        "decision.states": SETTINGS["decision__states"],
    }
    shrunk = {
        name: {key: sizes.get(key, value) for key, value in presets.flatten(own).items()}
        for name, own in shipped["arms"].items()
    }
    values = shipped | {"base": str(small.config_file(tmp_path, **SETTINGS)), "arms": shrunk, "seeds": [0]}
    (study := tmp_path / "study.py").write_text(f"get_config = lambda: {values!r}")
    table = command(capsys, "compare", f"--config={study}", f"--workdir={tmp_path}/all", "--config.steps=0")
    assert "Executor calls" in table and "Irreversible errors" in table
    assert table.count("Testing the base model") == 2  # The start's, and one for all that continue from it.
    run = tmp_path / "alone"
    agent_rl.train(small.config(**SETTINGS, model__name=f"{tmp_path}/all/start/seed_0"), run)
    assert np.array_equal(weights(tmp_path / "all/visited_rl/seed_0"), weights(run))
    assert small.rows(tmp_path / "all/visited_rl/seed_0", "evals.jsonl") == small.rows(run, "evals.jsonl")
    arms = ("demonstrations", "visited", "visited_mixed")
    clean, visited, mixed = (small.rows(tmp_path / f"all/{arm}/seed_0")[-1] for arm in arms)
    assert (
        clean["states"] == visited["states"]
        and clean["after_mistake_share"] == 0 < visited["after_mistake_share"]
    )
    assert (visited["teacher_share"], mixed["teacher_share"]) == (0, 1)
    results = json.loads((tmp_path / "all/comparison.json").read_text())["results"]
    logged = small.rows(run, "evals.jsonl")[-1]["executor_calls"]
    assert results[-1]["means"]["executor_calls"]["mean"] == pytest.approx(logged)


@pytest.mark.slow
def test_a_local_model_executes_and_a_config_passes_its_check(run, tmp_path, capsys):
    flags = [f"--config.decision.executor={run}", "--config.decision.threshold=1"]
    executor, chooser = json.loads(command(capsys, "evaluate", f"--model={run}", "--json", *flags))["results"]
    assert executor["executor_calls"] == chooser["executor_calls"] == executor["turns"] >= 1
    assert "FAIL" not in command(
        capsys, "train", f"--config={small.config_file(tmp_path, **SETTINGS)}", "--check"
    )


@pytest.mark.slow
def test_a_chooser_learns_from_older_episodes_and_resumes_exactly(tmp_path, monkeypatch):
    config = small.config(**SETTINGS | {"steps": 3, "rollout__lag": 1, "eval__max_test_tasks": 0})
    agent_rl.train(config, tmp_path / "whole")
    assert [row.get("lag", 0) for row in small.rows(tmp_path / "whole")[-3:]] == [0, 1, 1]
    labelled = steps.labelled

    def broken(method, groups, step):
        return 1 / 0 if step == 2 and not method.supervised else labelled(method, groups, step)

    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(steps, "labelled", broken)
        agent_rl.train(config, tmp_path / "broken")
    agent_rl.train(config, tmp_path / "broken")
    assert small.rows(tmp_path / "broken") == small.rows(tmp_path / "whole")
    np.testing.assert_array_equal(weights(tmp_path / "broken"), weights(tmp_path / "whole"))
