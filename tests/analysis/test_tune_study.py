import pytest

from agent_rl import UsageError
from agent_rl.runs import studies
from benchmarks import tune_study
from tests import small
from tests.commands.test_compare import study_file

RATES = [1e-6, 0.05]


@pytest.mark.slow
def test_each_arm_tries_each_rate_on_validation_and_builds_on_the_best(tmp_path, monkeypatch):
    arms = {"first": {"method": "sft"}, "second": {"method": "opd", "teacher.model": "@first"}}
    workdir = tmp_path / "tuning"
    study = studies.resolve(study_file(tmp_path, arms=arms, baseline="first"), str(workdir))
    scores = tune_study.tune(study, workdir, RATES)

    for arm in arms:
        for rate in RATES:
            run = workdir / ".trials" / f"{arm}_{rate:g}" / "seed_0"
            evals = small.rows(run, "evals.jsonl")
            assert {row["split"] for row in evals} == {"validation"}
            assert scores[arm][rate] == [evals[-1]["success"]]
            assert f'"learning_rate": {rate}' in (run / "config.json").read_text()
    winner = RATES[scores["first"][RATES[1]] > scores["first"][RATES[0]]]
    assert (workdir / "first" / "seed_0").resolve().parent.name == f"first_{winner:g}"

    monkeypatch.setattr(tune_study, "train_arm", lambda *_: pytest.fail("A finished trial ran again."))
    assert tune_study.tune(study, workdir, RATES) == scores


def test_a_studys_own_folder_is_refused(tmp_path):
    (tmp_path / "lambda_0" / "seed_0").mkdir(parents=True)
    with pytest.raises(UsageError, match="holds a study's runs"):
        tune_study.tune(studies.resolve(study_file(tmp_path), str(tmp_path)), tmp_path, RATES)


def test_the_table_has_means_over_seeds_and_a_tie_goes_to_the_lower_rate():
    scores = {"a": {0.1: [0.5, 0.25], 1: [0.25, 1]}, "tie": {1: [0.5], 0.1: [0.5]}, "start": {0.1: [0.25]}}
    assert tune_study.table(scores, [0.1, 1]).splitlines()[2:] == [
        "| a | 37.5 | 62.5 | 1 |",
        "| tie | 50.0 | 50.0 | 0.1 |",
        "| start | 25.0 |  |  |",
    ]
