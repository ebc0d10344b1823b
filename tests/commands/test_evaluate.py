import dataclasses
import json

import pytest

from agent_rl.commands import main
from agent_rl.data.logs.reader import read_episodes
from tests import small
from tests.fake_endpoint import FakeEndpoint, completion


def evaluate(capsys, *flags):
    capsys.readouterr()
    assert main(["evaluate", "--json", *flags]) == 0
    return json.loads(capsys.readouterr().out)


def files(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


def test_a_run_repeats_its_own_test_and_is_left_alone(small_run, tmp_path, capsys):
    before, out = files(small_run), tmp_path / "new" / "episodes.jsonl"
    results = evaluate(capsys, f"--model={small_run}", f"--out={out}")["results"]
    logged = small.rows(small_run, "evals.jsonl")[-2:]
    assert results == [{key: row[key] for key in result} for row, result in zip(logged, results, strict=True)]
    assert [result["temperature"] for result in results] == [0.7, 0] and "pass_at_2" in results[0]
    kept = read_episodes(small_run / "episodes" / "sft-test-000003.jsonl", pytest.fail)
    assert list(read_episodes(out, pytest.fail)) == [
        dataclasses.replace(e, weights_version=None) for e in kept
    ]

    first = evaluate(capsys, f"--workdir={small_run}", "--step=1", f"--out={tmp_path / 'first.jsonl'}")
    assert "step 1 of sft" in first["player"]
    assert (tmp_path / "first.jsonl").read_text() != out.read_text()
    assert files(small_run) == before


def test_the_experts_table(capsys):
    assert main(["evaluate", "--policy=expert", *small.flags(eval__max_test_tasks=4, eval__samples=2)]) == 0
    table = {line.split("  ")[0]: line.split() for line in capsys.readouterr().out.splitlines()}
    assert table["Episodes"][1:] == ["8", "4"]
    assert table["Success, %"][-3:] == ["100.0", "[51.0,", "100.0]"]  # Wilson's interval for 4 of 4.
    assert table["Completion, %"][2] == "83.3"  # "hello" has 5 letters, over its length plus 1.
    assert table["pass@2, %"][-1] == "-" and table["Turns"][1] == "2.00"


def test_an_endpoints_faults_are_kept_apart_from_its_mistakes(tmp_path, capsys, monkeypatch):
    pytest.importorskip("openai", reason="install the endpoint extra")
    monkeypatch.setenv("OPENAI_API_KEY", "sk-secret")

    def answer(request):
        task, later = request["messages"][0]["content"], len(request["messages"]) > 1
        return {
            "test 0": (500, "sk-secret broke it"),
            "test 1": completion(None),
            "test 2": (400, "maximum context length exceeded") if later else completion("hello"),
            "test 3": completion("hello", "length"),
        }.get(task, completion("hello"))

    with FakeEndpoint(answer) as server:
        flags = small.flags(
            endpoint__url=server.url, endpoint__retries=0, eval__max_test_tasks=5, eval__temperatures=[0]
        )
        assert (
            main(["evaluate", "--policy=endpoint", "--model=big", f"--out={tmp_path / 'e.jsonl'}", *flags])
            == 0
        )
    episodes = list(read_episodes(tmp_path / "e.jsonl", pytest.fail))
    assert [e.end for e in episodes] == ["policy_error", "done", "token_cap", "done", "done"]
    assert [e.success for e in episodes] == [False, False, False, True, True]
    assert {request["model"] for request in server.requests} == {"big"}
    out, err = capsys.readouterr()
    assert "1 of 5 episodes failed" in err and "2 of 7 replies were cut short" in err
    assert "sk-secret" not in out + err + (tmp_path / "e.jsonl").read_text()

    with FakeEndpoint(lambda _: (401, "no")) as server:
        assert (
            main(
                [
                    "evaluate",
                    "--policy=endpoint",
                    "--model=big",
                    *flags,
                    f"--config.endpoint.url={server.url}",
                ]
            )
            == 2
        )
    assert len(server.requests) == 1 and "OPENAI_API_KEY" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "Say who acts"),
        (["--config=tiny"], "Name a run"),
        (["--model={run}", "--step=9"], "one of 1, 2, 3"),
        (["--policy=expert", "--step=last"], "--step chooses"),
        (["--workdir={run}/model"], "no run folder"),
        (["--model={run}/missing"], "not a folder"),
        (["--model={run}", "--out={run}/new.jsonl"], "leaves a run as it is"),
        (["--policy=expert", f"--out={__file__}"], "exists"),
        (["--model={run}", "--split=validation"], "eval.max_validation_tasks is 0"),
        (["--model={run}", "--policy=endpoint"], "endpoint.url"),
        (["--model={run}", "--config.eval.temperatures=[]"], "is empty"),
    ],
)
def test_bad_input_is_refused(small_run, capsys, flags, message):
    assert main(["evaluate", *(flag.format(run=small_run) for flag in flags)]) == 2
    assert message in capsys.readouterr().err
