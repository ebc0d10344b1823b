import dataclasses
import datetime
import enum
import json
from typing import Annotated, Literal

import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agent_rl import Action, Task, ToolCall, UsageError
from agent_rl.envs import ToolError, check, tool_env

TASK = Task("t", {"prompt": "Buy {two} pens.", "basket": []})


class Colour(enum.Enum):
    RED = "red"


@dataclasses.dataclass
class Label:
    title: str
    colour: Colour


def add(state, item: str, count: int = 1, size: Literal["S", "L"] = "S"):
    """Puts an item in the basket.

    Args:
        item: What to buy.
    """
    if count < 1:
        raise ToolError("Buy at least one.")
    state["basket"].append([item, count, size])
    return state["basket"]


def tag(labels: list[Label]) -> None:
    assert all(isinstance(label.colour, Colour) for label in labels)


Basket = tool_env([add, tag], lambda task, state, reply: len(state["basket"]) / 2, system="You shop.")


def answers(*calls):
    env = Basket()
    env.reset(TASK)
    return env.step(Action(calls=calls)).observation


def test_hints_and_docstrings_become_schemas():
    start = Basket().reset(TASK)
    assert [message["content"] for message in start.messages] == ["You shop.", "Buy {two} pens."]
    properties = {
        "item": {"type": "string", "description": "What to buy."},
        "count": {"type": "integer"},
        "size": {"type": "string", "enum": ["S", "L"]},
    }
    assert start.tools[0]["function"] == {
        "name": "add",
        "description": "Puts an item in the basket.",
        "parameters": {"type": "object", "properties": properties, "required": ["item"]},
    }
    label = start.tools[1]["function"]["parameters"]["properties"]["labels"]["items"]["properties"]
    assert (label["title"], label["colour"]["enum"]) == ({"type": "string"}, ["red"])
    assert "$" not in json.dumps(start.tools)


@pytest.mark.parametrize(("calls", "completion", "success"), [(0, 0, False), (1, 0.5, False), (2, 1, True)])
def test_a_reply_without_a_call_is_scored_on_the_episodes_own_state(calls, completion, success):
    env = Basket()
    env.reset(TASK)
    for _ in range(calls):
        assert not env.step(Action(calls=(ToolCall("add", {"item": "pen"}),))).done
    step = env.step(Action("Done."))
    assert (step.done, step.completion, step.success) == (True, completion, success)
    assert TASK.data["basket"] == []


@pytest.mark.parametrize(
    ("call", "answer"),
    [
        (ToolCall("add", {"item": 7, "count": "2"}), '[["7", 2, "S"]]'),
        (ToolCall("tag", {"labels": [{"title": "a", "colour": "red"}]}), "OK."),
        (ToolCall("tag", {"labels": [{"title": "a"}]}), "Error: labels.0.colour: Field required."),
        (ToolCall("add", {"item": "pen", "count": 0}), "Error: Buy at least one."),
        (ToolCall("add", {"item": "pen", "size": "M"}), "Error: size: Input should be 'S' or 'L'."),
        (ToolCall("add", {"itme": "pen"}), "Error: item is missing. Unknown argument 'itme'."),
        (ToolCall("add", {"item": "pen", "state": {}}), "Error: Unknown argument 'state'."),
        (ToolCall("ad"), "Error: Unknown tool 'ad'. Did you mean 'add'?"),
        (ToolCall("add", error="the call is not closed"), "Error: the call is not closed."),
    ],
)
def test_a_call_gets_its_result_or_what_to_mend(call, answer):
    assert answers(call)[0].startswith(answer)


class Part(pydantic.BaseModel, strict=True):
    name: str = pydantic.Field(alias="title")
    colour: Colour | None = None
    parts: list["Part"] = []
    style: dict = {"title": "bold"}


def build(
    part: Part,
    code: Annotated[str, "The order's code."],
    count: int = pydantic.Field(ge=1, description="How many."),
    notes: list[str] = pydantic.Field(default_factory=list),  # noqa: B008
    wait: Annotated[datetime.timedelta | None, pydantic.Field(description="For how long.")] = None,
):
    return repr([part.colour, [one.name for one in part.parts], code, count, notes, wait])


def test_pydantic_models_and_fields_mean_what_pydantic_means():
    env = tool_env([build], lambda *_: 0)()
    schema = env.reset(TASK).tools[0]["function"]["parameters"]
    part, code, count, _, wait = schema["properties"].values()
    assert schema["required"] == ["part", "code", "count"]
    assert code == {"type": "string", "description": "The order's code."}
    assert count == {"type": "integer", "minimum": 1, "description": "How many."}
    assert wait["description"] == "For how long."
    assert part["required"] == ["title"] and part["properties"]["style"]["default"] == {"title": "bold"}
    assert part["properties"]["parts"]["items"] == {"type": "object"}

    given = {"part": {"title": "a", "colour": "red", "parts": [{"title": "b"}]}, "code": 7, "count": 2}
    calls = [ToolCall("build", given | more) for more in ({}, {"wait": 60}, {"count": 0})]
    assert env.step(Action(calls=tuple(calls))).observation == [
        repr([Colour.RED, ["b"], "7", 2, [], None]),
        repr([Colour.RED, ["b"], "7", 2, [], datetime.timedelta(seconds=60)]),
        "Error: count: Input should be greater than or equal to 1.",
    ]


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["", "1", "S", "é"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.just("title"), inner),
    max_leaves=3,
)
ARGUMENTS = st.dictionaries(st.sampled_from(["item", "count", "size", "labels", "state"]), VALUES, max_size=2)


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(st.lists(st.builds(ToolCall, st.sampled_from(["add", "tag", ""]), ARGUMENTS), min_size=1, max_size=3))
def test_no_call_can_fail_the_episode(calls):
    assert [type(answer) for answer in answers(*calls)] == [str] * len(calls)


def untyped(x): ...
def starred(*x: int): ...
def opaque(x: ToolError): ...
@pytest.mark.parametrize(
    ("tools", "message"),
    [
        ([untyped], "'x' of the tool untyped needs a type hint"),
        ([starred], "ordinary, named"),
        ([opaque], "a type that an agent cannot write"),
        ([lambda: 1], "named function"),
        ([add, add], "same name"),
    ],
)
def test_a_function_that_cannot_be_a_tool_is_refused(tools, message):
    with pytest.raises(UsageError, match=message):
        tool_env(tools, lambda *_: 0)


def test_a_wrong_scoring_function_is_refused():
    with pytest.raises(UsageError, match=r"must take \(task, state, reply\)"):
        tool_env([add], lambda reply: 0)
    with pytest.raises(UsageError, match="returned None"):
        check(tool_env([add], lambda *_: None), [TASK])
    with pytest.raises(UsageError, match="from 0 to 1"):
        check(tool_env([add], lambda *_: 10), [TASK])


@pytest.mark.slow
def test_local_functions_run_in_a_worker_process():
    def double(n: int) -> int:
        return 2 * n

    with pytest.raises(UsageError, match="not int 2$"):  # The score, computed in the worker.
        check(tool_env([double], lambda *_: double(1)), [TASK], isolation="process")
