import collections

import numpy as np
import pytest

from agent_rl import Action, Decision, ToolCall
from agent_rl.config import DecisionConfig
from agent_rl.methods.decisions.menu import Menu, Special, state_text
from agent_rl.methods.decisions.mistakes import Mistake, Script, mine


def tool(name, required=None, **properties):
    parameters = {"properties": properties, "required": list(properties) if required is None else required}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def menu(text, *tools, **config):
    return Menu([{"role": "user", "content": text}], tools, DecisionConfig(**config))


def call(name, **arguments):
    return Action(calls=(ToolCall(name, arguments),))


def assembled(menu, *answers, reply=None):
    answers = iter(answers)

    def ask(question):
        return question.values[next(answers)]
        yield

    with pytest.raises(StopIteration) as stop:
        next(menu.assemble(ask, reply))
    return stop.value.value


@pytest.mark.parametrize(
    ("schema", "options"),
    [
        (
            {"type": "string"},
            ["Mary Ann", "A-17", "2.5", "12", "12 Mill Lane", "Mill Lane", "ring twice", "a@b.org"],
        ),
        ({"type": "integer"}, ["12"]),
        ({"type": "number"}, ["2.5", "12"]),
        ({"type": "boolean"}, ["true", "false"]),
        ({"enum": ["red", 3]}, ["red", "3"]),
        ({"anyOf": [{"const": "all"}, {"type": "integer"}, {"type": "null"}]}, ["all", "12"]),
        ({"type": "array"}, []),
    ],
)
def test_an_argument_is_offered_its_values_or_the_spans_of_its_type(schema, options):
    text = 'Send Mary Ann part A-17, 2.5 kg, to 12 Mill Lane. {"note": "ring twice"} from a@b.org.'
    question = menu(text, tool("f", x=schema)).argument("f", "x", {})
    assert list(question.values) == [*options, "other"]


def test_spans_are_bounded_and_can_be_redefined():
    string = tool("f", x={"type": "string"})
    assert [*menu("1 2 3 1", string, max_spans=2).argument("f", "x", {}).values] == ["3", "1", "other"]
    assert [*menu("a [b] [c]", string, spans=r"\[(\w)\]").argument("f", "x", {}).values] == [
        "b",
        "c",
        "other",
    ]


def test_answers_make_a_typed_call_and_the_call_gives_them_back():
    shop = menu(
        "Buy 12.", tool("buy", ["n", "wrap"], n={"type": "integer"}, wrap={"type": "boolean"}, tag={})
    )
    action = assembled(shop, "buy", "12", "false", "omit")
    assert action == call("buy", n=12, wrap=False)
    assert [(q.text, q.answer(action)) for q in shop.path(action)] == [
        ("Which tool?", "buy"),
        ("Which n for buy?", "12"),
        ("Which wrap for buy(n=12)?", "false"),
        ("Which tag for buy(n=12, wrap=false)?", "omit"),
    ]
    assert shop.path(action)[1].answer(call("buy", n=13)) == "other"
    assert shop.tools().answer(call("steal")) is None


def test_free_text_and_the_last_reply_are_left_to_the_executor():
    shop = menu("Buy 12.", tool("buy", n={"type": "integer"}))
    assert assembled(shop, "buy", "other") is None
    assert assembled(shop, "finish") is None
    assert assembled(shop, "finish", reply="") == Action("")


def test_a_tool_named_finish_and_a_value_named_other_stay_themselves():
    shop = menu("Go.", tool("finish", why={"enum": ["late", "other"]}))
    assert shop.tools().values == {"finish": "finish", "(finish)": Special.FINISH}
    assert assembled(shop, "finish", "other") == call("finish", why="other")
    assert assembled(shop, "finish", "(other)") is None
    assert shop.tools().answer(Action("Bye.")) == "(finish)"


def test_a_states_text_only_grows():
    messages = [
        {"role": "user", "content": "Hi."},
        call("f", x=1).to_message(0),
        {"role": "tool", "content": "2"},
    ]
    described = [{"function": {"name": "f", "description": "Adds\n one."}}]
    assert state_text(messages, described) == "Tool f: Adds one.\nUser: Hi.\nAgent: f(x=1)\nResult: 2"
    assert all(state_text(messages).startswith(state_text(messages[:n])) for n in range(3))


def test_only_mistakes_that_an_episode_outlived_are_mined():
    def decision(task, turn, answer, actor="chooser"):
        return Decision(
            "", "Which tool?", ["a", "b"], "a", answer=answer, actor=actor, task_id=task, turn=turn
        )

    outlived, fatal = (
        [decision("1", 0, "b"), decision("1", 1, "a")],
        [decision("2", 0, "a"), decision("2", 1, "b")],
    )
    replayed = [decision("3", 0, "b", "script"), decision("3", 1, "a")]
    assert mine(outlived + fatal + replayed) == {Mistake("Which tool", "a", "b"): 1}


def test_a_mistake_is_replayed_on_another_task_where_it_fits():
    desk = menu("Not 7 but 8.", *(tool(name, id={"type": "string"}) for name in ("ship", "look", "burn")))

    def replays(mistakes, gold, rate=1.0):
        script = Script(collections.Counter(mistakes), rate)
        actions = (script.action(desk, gold, np.random.default_rng(seed)) for seed in range(400))
        return collections.Counter(action and str(action.calls[0]) for action in actions)

    wrong_tool, wrong_span = Mistake("Which tool", "ship", "look"), Mistake("Which id for ship", "31", "32")
    assert replays({wrong_tool: 1}, call("burn", id="8")) == {None: 400}
    counts = replays({wrong_tool: 3, wrong_span: 1}, call("ship", id="8"), rate=0.5)
    assert counts == pytest.approx({None: 200, 'look(id="8")': 150, 'ship(id="7")': 50}, abs=25)
