"""bfloat16 learns from its first step, and what a run tested is what its user gets."""

import dataclasses
import json
import shutil

import numpy as np
import pytest
from etils import epath

import agent_rl
from agent_rl.commands import main
from agent_rl.learning import scoring
from agent_rl.model import make_mesh, rounding
from agent_rl.runs import check, inferred_dtype, models
from agent_rl.runs.store.checkpoints import CheckpointId
from tests import checkpoints, small
from tests.released import runs as released

MESH = make_mesh(1, -1, 1)
IDS = list(range(5, 300, 3))
TESTED = {"eval__max_test_tasks": 6, "eval__temperatures": [1.0]}


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """A checkpoint in bfloat16, as models are published."""
    folder = tmp_path_factory.mktemp("published")
    shape = {"model__scratch__width": 64, "model__scratch__mlp_width": 256}
    agent_rl.train(small.config(method="sft", steps=1, **shape), folder / "run")
    export(folder / "run", folder / "model")
    (folder / "model/policy.json").unlink()
    checkpoints.reference_model(folder / "model").bfloat16().save_pretrained(folder / "model")
    return folder / "model"


@pytest.fixture
def auto_is(monkeypatch):
    def change(dtype):
        for module in (models, inferred_dtype):
            monkeypatch.setattr(module, "default_dtype", lambda: dtype)

    models._inferred.cache_clear()
    return change


def train(workdir, start, **changes):
    settings = {"method": "sft", "model__name": start, "model__dtype": "bfloat16"}
    agent_rl.train(small.config(**settings | {"optimizer__learning_rate": 1e-5} | changes), workdir)
    return workdir


def export(run, out):
    assert main(["export", f"--workdir={run}", f"--out={out}"]) == 0
    return out


def matrices(model):
    params = model.variables["params"]
    return small.flat([params["embedding"], *(params["layers"][f"{n}_proj"] for n in ("q", "up", "down"))])


def weights(name, dtype="float32"):
    return matrices(agent_rl.load_model(name, dtype))


def arrived(change, due):
    return change @ due / (due @ due)


def masters(workdir, stage, step):
    return models.restored(epath.Path(workdir), CheckpointId(stage, step), MESH, "bfloat16")


def replies(path):
    episodes = map(json.loads, path.read_text().splitlines())
    return [(turn["tokens"], turn["logprobs"]) for episode in episodes for turn in episode["turns"]]


def evaluated(name, out, *flags):
    assert main(["evaluate", f"--model={name}", f"--out={out}", *flags]) == 0
    return replies(out)


def test_three_small_steps_lower_the_loss_as_far_in_both_types(published, tmp_path):
    falls = []
    for dtype in ("float32", "bfloat16"):
        rows = small.rows(train(tmp_path / dtype, published, model__dtype=dtype, steps=4, sft__batch_size=6))
        falls.append(rows[0]["loss"] - rows[3]["loss"])
    assert falls[0] > 0.05 and falls[1] == pytest.approx(falls[0], rel=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["grpo", "opd", "opsd", "skill_sd", "decision_sft", "decision_grpo"])
def test_the_first_update_of_every_method_reaches_the_policy(published, tmp_path, method):
    changes = {"opd": {"teacher__model": published.parent / "run"}}.get(method, {})
    if "decision" in method:
        changes = {"env__name": "examples.tickets:Tickets", "rollout__max_tokens": 512}
        changes |= {"decision__states": 8, "decision__batch_size": 8, "decision__threshold": 0}
    run = train(tmp_path, published, method=method, steps=1, **changes)
    start = models.new_student(small.config(model__name=published, model__dtype="bfloat16"), published, MESH)
    due = matrices(masters(run, method, 1)) - matrices(start)
    assert np.abs(due).max() == pytest.approx(1e-5, rel=0.02)
    assert arrived(weights(run) - weights(published), due) == pytest.approx(1, abs=0.1)


def test_at_step_0_the_student_is_exactly_the_checkpoint(published, tmp_path):
    run = train(tmp_path / "run", published, steps=0, **TESTED)
    plain = evaluated(published, tmp_path / "plain.jsonl", f"--config={run / 'config.json'}")
    assert replies(run / "episodes/base-test-000000.jsonl") == plain


def test_the_trainer_sees_nothing_of_the_places_in_the_cells(published):
    model = agent_rl.load_model(published, "bfloat16")
    students = ({"params": rounding.spread(model.variables["params"], seed)} for seed in (0, 1))
    scores = [agent_rl.token_logprobs(dataclasses.replace(model, variables=one), IDS) for one in students]
    np.testing.assert_array_equal(*scores)


def test_a_run_resumes_exactly_and_in_its_own_type_on_another_kind_of_machine(published, tmp_path, auto_is):
    settings = {"method": "skill_sd", "model__dtype": "auto", "teacher__sync_every": 2, "grpo__kl": 0.1}
    auto_is("bfloat16")
    whole = train(tmp_path / "whole", published, steps=3, **settings)
    split = train(tmp_path / "split", published, steps=1, **settings)
    auto_is("float32")
    train(split, published, steps=3, **settings)
    assert small.rows(split) == small.rows(whole) and small.rows(whole)[0]["reference_kl"] < 1e-4
    assert json.loads((split / "config.json").read_text())["dtype"] == "bfloat16"
    np.testing.assert_array_equal(*(matrices(masters(run, "skill_sd", 3)) for run in (whole, split)))


@pytest.mark.slow
@pytest.mark.parametrize(("here", "there"), [("bfloat16", "float32"), ("float32", "bfloat16")])
def test_a_run_and_its_export_play_as_tested_wherever_they_go(published, tmp_path, auto_is, here, there):
    auto_is(here)
    run = train(tmp_path / "run", published, model__dtype="auto", **TESTED)
    tested = replies(run / "episodes/sft-test-000002.jsonl")
    auto_is(there)
    out = export(run, tmp_path / "export")
    assert evaluated(run, tmp_path / "run.jsonl") == tested
    assert evaluated(out, tmp_path / "export.jsonl", f"--config={run / 'config.json'}") == tested
    exact = matrices(masters(run, "sft", 2))
    np.testing.assert_array_equal(weights(out), exact.astype(np.float32).astype(here).astype(float))
    policy = agent_rl.token_logprobs(agent_rl.load_model(run, here), IDS)
    assert np.abs(checkpoints.reference_logprobs(out, IDS) - policy).mean() < 0.02


@pytest.mark.parametrize("rank", [0, 2], ids=["whole", "merged adapter"])
@pytest.mark.slow
def test_a_small_float32_fine_tuning_survives_as_a_bfloat16_teacher_or_base(published, tmp_path, rank):
    run = train(tmp_path / "run", published, model__dtype="float32", model__lora_rank=rank)
    out, start = export(run, tmp_path / "export"), weights(published)
    due = weights(out) - start
    over = train(tmp_path / "over", run, model__lora_rank=2, steps=1)
    assert arrived(weights(out).astype("bfloat16").astype(float) - start, due) < 0.5
    for kept in (weights(out, "bfloat16"), weights(over)):
        assert arrived(kept - start, due) == pytest.approx(1, abs=0.1)


@pytest.mark.slow
def test_an_adapter_learns_as_fast_in_both_types_over_exactly_the_tested_run(published, tmp_path):
    base = train(tmp_path / "base", published)
    changes = []
    for dtype in ("float32", "bfloat16"):
        run = train(
            tmp_path / dtype, base, model__dtype=dtype, model__lora_rank=4, steps=4, sft__batch_size=6
        )
        frozen = (small.flat(agent_rl.load_model(one).variables["params"]) for one in (run, base))
        np.testing.assert_array_equal(*frozen)
        changes.append(small.rows(run)[0]["loss"] - small.rows(run)[3]["loss"])
    assert changes[1] == pytest.approx(changes[0], rel=0.15)


@pytest.mark.parametrize("fault", [None, "not spread", "not rounded"])
def test_the_check_tells_whether_small_updates_arrive(published, monkeypatch, request, fault):
    if fault == "not spread":
        monkeypatch.setattr(rounding, "spread", lambda params, seed: rounding.cast(params, "float32"))
    if fault == "not rounded":
        monkeypatch.setattr("agent_rl.model.decoder.nearest", lambda x, dtype: x)
        scoring.score_pack.clear_cache()
        request.addfinalizer(scoring.score_pack.clear_cache)

    def first(verdict):
        raise StopIteration(verdict)

    with pytest.raises(StopIteration) as stop:
        check.check(small.config(model__name=published, model__dtype="bfloat16"), None, first)
    assert stop.value.value[:2] == ("small updates", fault is None)


@pytest.mark.parametrize("name", released.AUTO_RUNS)
@pytest.mark.slow
def test_a_released_run_shows_what_auto_meant_and_goes_on_in_that_type(stored, auto_is, name):
    dtype = name.split("_")[1]
    auto_is("float32" if dtype == "bfloat16" else "bfloat16")
    tested = replies(stored / name / "episodes/sft-test-000002.jsonl")
    again = evaluated(name, stored / "again.jsonl")
    assert [tokens for tokens, _ in again] == [tokens for tokens, _ in tested]
    agent_rl.train(released.AUTO_RUNS[name] | {"steps": 3}, name)
    header = json.loads((stored / name / "config.json").read_text())
    assert (header["format_version"], header["dtype"], len(small.rows(name))) == (2, dtype, 3)


def test_a_released_bfloat16_run_is_spread_on_resuming_and_keeps_its_policy(stored):
    config = models.with_dtype(small.config(model__name="export"), "bfloat16")
    model = models.resumed_student(config, epath.Path(stored / "auto_bfloat16"), CheckpointId("sft", 2), MESH)
    policy = dataclasses.replace(
        model, variables={"params": rounding.policy(model.variables["params"], "bfloat16")}
    )
    np.testing.assert_array_equal(matrices(policy), weights("auto_bfloat16"))
    assert not np.array_equal(matrices(model), matrices(masters(stored / "auto_bfloat16", "sft", 2)))


def test_a_released_run_without_evidence_says_so_and_takes_its_owners_word(stored, auto_is, caplog):
    auto_is("float32")
    tested, header = weights("auto_bfloat16"), stored / "unknown/config.json"
    shutil.copytree("auto_bfloat16", "unknown", ignore=shutil.ignore_patterns("episodes"))
    assert not np.array_equal(weights("unknown"), tested) and "does not say which type" in caplog.text
    header.write_text(json.dumps(json.loads(header.read_text()) | {"dtype": "bfloat16"}))
    np.testing.assert_array_equal(weights("unknown"), tested)
    header.write_text(json.dumps(json.loads(header.read_text()) | {"dtype": "bf16"}))
    with pytest.raises(agent_rl.UsageError, match="'bf16'. It must be float32 or bfloat16"):
        weights("unknown")
