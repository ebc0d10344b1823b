import json
import math
import random

import numpy as np
import pytest
from scipy import special

from agent_rl import Decision, UsageError
from agent_rl.config import EndpointConfig
from agent_rl.data import decision_records
from agent_rl.methods.decisions import teachers
from agent_rl.rollout.endpoint import Endpoint
from tests.damage import damage, damage_bytes
from tests.fake_endpoint import FakeEndpoint, completion

GOOD = {
    "state": "User: Hi.",
    "question": "Which id?",
    "options": ["7", "other"],
    "gold": "7",
    "teacher": [0.9, 0.1],
}


def write(folder, *rows):
    path = folder / "states.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"gold": "8"}, "its gold, '8', is not among its options"),
        ({"gold": 0}, "is not among its options"),
        ({"gold": None}, "it has no gold"),
        ({"options": []}, "it has no options"),
        ({"options": None}, "it has no options"),
        ({"options": ["7", 7]}, "'7' is there twice"),
        ({"teacher": [1.0]}, "for each of its 2 options"),
        ({"teacher": []}, "for each of its 2 options"),
        ({"teacher": [0.9, 0.4]}, "sum to 1.3"),
        ({"teacher": [1.5, -0.5]}, "from 0 to 1"),
        ({"teacher": [math.nan, 1]}, "from 0 to 1"),
        ({"teacher": {"8": 1}}, "'8', which is not among"),
        ({"probabilities": [0.1, 0.1]}, "sum to 0.2"),
        ({"format_version": 2}, "Upgrade"),
    ],
)
def test_a_bad_record_is_refused_with_its_file_and_line(tmp_path, change, message):
    with pytest.raises(UsageError, match=rf"states\.jsonl:2: .*{message}"):
        decision_records.read(write(tmp_path, GOOD, GOOD | change))


def test_records_read_as_people_write_them_and_as_we_do(tmp_path):
    (decision,) = decision_records.read(
        write(tmp_path, GOOD | {"options": [7, "other"], "gold": 7, "teacher": {"7": 0.99}})
    )
    assert decision == Decision("User: Hi.", "Which id?", ["7", "other"], "7", teacher=[0.99, 0])
    decision = Decision(
        "s\u2028",
        "q",
        [" a", "b"],
        " a",
        "model-labelled",
        None,
        [0.25, 0.75],
        "b",
        "chooser",
        True,
        "t",
        1,
        2,
    )
    (tmp_path / "own.jsonl").write_text(decision_records.to_line(decision))
    assert decision_records.read(tmp_path / "own.jsonl") == [decision]


def test_a_table_that_was_saved_as_json_reads_the_same(tmp_path):
    saved = {"format_version": 1.0, "task_id": 7.0, "turn": 2.0, "after_mistake": "TRUE", "label_source": ""}
    (decision,) = decision_records.read(write(tmp_path, GOOD | saved | {"Actor": " Script"}))
    assert decision == Decision(**GOOD, actor="script", after_mistake=True, task_id="7", turn=2)


def test_too_many_records_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(decision_records, "MAX_DECISIONS", 2)
    with pytest.raises(UsageError, match="more than 2 decisions"):
        decision_records.read(write(tmp_path, GOOD, GOOD, GOOD))


def test_damage_gives_a_message_or_a_sound_record(tmp_path):
    whole = json.loads(
        decision_records.to_line(Decision(**GOOD, label_source="answer-key", answer="7", actor="script"))
    )
    for draw in map(random.Random, range(400)):
        path = write(tmp_path, damage(whole, draw))
        if draw.random() < 0.3:
            path.write_bytes(damage_bytes(path.read_bytes(), draw))
        try:
            decisions = decision_records.read(path)
        except UsageError as error:
            assert "states.jsonl" in str(error)
        else:
            assert teachers.mixed_target(decisions[0], 0.3).sum() == pytest.approx(1)


def test_a_file_teaches_whatever_the_order_of_the_options(tmp_path):
    teacher = teachers.file_teacher(str(write(tmp_path, GOOD | {"gold": None})))
    known, unknown = teacher(
        [Decision(state, "Which id?", ["other", "7"]) for state in ("User: Hi.", "Other")]
    )
    assert special.softmax(known) == pytest.approx([0.1, 0.9]) and unknown is None


def taught(answer, options):
    pytest.importorskip("openai")
    with FakeEndpoint(answer) as server:
        endpoint = Endpoint(EndpointConfig(server.url, "large"))
        try:
            (logits,) = teachers.endpoint_teacher(endpoint)([Decision("User: Hi.", "Which?", options)])
        finally:
            endpoint.close()
    return logits, server.requests


def with_logprobs(top):
    body = completion("A")
    listed = [{"token": token, "logprob": math.log(p)} for token, p in top.items()]
    body["choices"][0]["logprobs"] = {"content": [{"token": "A", "top_logprobs": listed}]}
    return body


def test_an_endpoints_letters_become_probabilities():
    logits, (request,) = taught(
        lambda _: with_logprobs({"A": 0.3, " A": 0.3, "B": 0.2, "The": 0.2}), [*"xyz"]
    )
    assert special.softmax(logits) == pytest.approx([0.75, 0.25, 0], abs=1e-6)
    assert request["messages"][0]["content"] == (
        "User: Hi.\n\nWhat should the agent do next? Which?\nA. x\nB. y\nC. z\n"
        "Answer with the letter of the best option."
    )
    assert (request["logprobs"], request["top_logprobs"]) == (True, 20)
    assert taught(lambda _: with_logprobs({"The": 1}), [*"xy"])[0] is None


def test_an_endpoint_grades_more_options_than_it_lists():
    def answer(request):
        pairs = [line.split(". ")[::-1] for line in request["messages"][0]["content"].splitlines()[3:-1]]
        return with_logprobs({letter: int(n) / sum(int(n) for n, _ in pairs) for n, letter in pairs})

    logits, _ = taught(answer, list(map(str, range(1, 61))))
    np.testing.assert_allclose(special.softmax(logits), np.arange(1, 61) / 1830)


def test_an_endpoint_without_log_probabilities_is_refused():
    with pytest.raises(UsageError, match="gave no top_logprobs"):
        taught(lambda _: completion("A"), [*"xy"])
