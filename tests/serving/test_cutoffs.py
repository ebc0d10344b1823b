import json

import openai
import pytest

from agent_rl import UsageError, presets, train
from agent_rl.commands import main
from agent_rl.cutoffs import NO_CUTOFFS, Cutoffs
from agent_rl.runs.evaluation import evaluation_jobs
from agent_rl.runs.tasks import open_environments
from tests import small
from tests.fake_endpoint import FakeEndpoint, completion
from tests.serving.clients import post

HI = {"role": "user", "content": "hi"}


@pytest.mark.parametrize("path", ["chat/completions", "responses", "messages"])
def test_each_api_passes_its_cutoffs_to_the_sampler(serve, path):
    client, sampler = serve()
    asked = {"input" if path == "responses" else "messages": [HI]}
    for cutoffs in ({"top_k": 20, "top_p": 0.8, "min_p": 0.1}, {"top_k": -1.0}, {}):
        assert post(client, asked | cutoffs, path)[0] == 200
    assert [request.cutoffs for request in sampler.requests] == [(20, 0.8, 0.1), NO_CUTOFFS, NO_CUTOFFS]


def test_a_harness_cannot_cut_what_is_trained_on(play):
    def run(task, base_url):
        client = openai.OpenAI(base_url=base_url, api_key="unused")
        answers = [post(client, {"messages": [HI], name: 1}) for name in ("top_k", "min_p")]
        assert [(status, body["error"]["param"]) for status, body in answers] == [
            (400, "top_k"),
            (400, "min_p"),
        ]
        return post(client, {"messages": [HI], "top_p": 0.5, "top_k": -1, "min_p": 0})[0] == 200

    (episode,), sampler = play(run)
    assert episode.success and [request.cutoffs for request in sampler.requests] == [NO_CUTOFFS]


def test_evaluation_cuts_at_temperatures_above_zero(scripted):
    config = small.config(eval__max_test_tasks=1, eval__top_k=20, eval__top_p=0.8, eval__min_p=0.1)
    policy = scripted(["hello"], config.rollout)
    with open_environments(config, None, ["test"]) as envs:
        envs.play(evaluation_jobs(envs.tasks["test"], [0.7, 0.0], config), policy)
    asked = {request.temperature: request.cutoffs for request in policy.sampler.requests}
    assert asked == {0.7: Cutoffs(20, 0.8, 0.1), 0.0: NO_CUTOFFS}


@pytest.mark.parametrize("unknown", ["min_p", "top_k"])
def test_an_endpoint_gets_the_cutoffs_and_one_that_it_refuses_is_not_dropped(unknown, capsys):
    def answer(request):
        return (400, f"Unknown parameter: '{unknown}'.") if unknown in request else completion("hello")

    with FakeEndpoint(answer) as server:
        flags = small.flags(
            endpoint__url=server.url,
            endpoint__model="m",
            eval__max_test_tasks=1,
            eval__temperatures=[0.7],
            eval__top_k=20,
            eval__top_p=0.8,
        )
        status = main(["evaluate", "--json", "--policy=endpoint", *flags])
    assert {(request["top_k"], request["top_p"]) for request in server.requests[2:]} == {(20, 0.8)}
    printed = capsys.readouterr()
    if unknown == "min_p":
        assert status == 0 and json.loads(printed.out)["results"][0]["failed"] == 0
    else:
        assert status and "Unknown parameter: 'top_k'" in printed.err


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        (["rollout.min_p=0.1"], "would bias the probability ratios.* set eval.min_p"),
        (["eval.top_p=1.5"], "less than or equal to 1"),
        (["method=decision_sft", "eval.top_k=2"], "all of its options"),
    ],
)
def test_cutoffs_are_refused_where_they_cannot_apply(overrides, cause, tmp_path):
    with pytest.raises(UsageError, match=cause):
        train(presets.resolve("tiny", overrides), tmp_path)
