import subprocess
import sys
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agent_rl import UsageError
from agent_rl.chat.compact import Compact
from agent_rl.chat.json_calls import JsonList
from agent_rl.chat.replies import NATIVE, parse_reply
from agent_rl.chat.xml_calls import Xml
from agent_rl.episode import Action, ToolCall
from tests.chat.families import FIND, REFUND, TOOLS, assistant, tool, user

SYNTAXES = pytest.mark.parametrize("syntax", [*NATIVE, JsonList, Compact])


def xml(name, **values):
    return Xml().spell(ToolCall(name, values))


@SYNTAXES
@pytest.mark.parametrize("thought", ["<think>\nHm.\n</think>\n\n", "Hm.\n</think>\n\n", "[THINK]Hm.[/THINK]"])
def test_every_syntax_is_read_without_knowing_the_model(syntax, thought):
    action = Action("Sure.", (FIND, REFUND), "Hm.")
    assert parse_reply(thought + syntax(TOOLS).write(action), TOOLS) == action


@pytest.mark.parametrize(
    "name",
    [
        "qwen3",
        "qwen3_thinking_2507",
        "qwen3_coder",
        "qwen3_8",
        "gemma4_v5",
        "llama3_1",
        "mistral_medium_3_5",
        "tiny",
    ],
)
def test_a_models_text_reads_the_same_from_a_log_as_from_the_sampler(name, chat_of):
    transcript = chat_of(name).transcript(TOOLS)
    ids = transcript.force(assistant("Sure.", FIND, REFUND, reasoning="Hm."))
    sampled = transcript.reply(ids)
    assert parse_reply(chat_of(name).decode(ids[:-1]), TOOLS) == sampled
    assert (sampled.text, sampled.calls) == ("Sure.", (FIND, REFUND))


@pytest.mark.parametrize(
    "text",
    [
        " Six. \n",
        '{"name": "Ann"}',
        '{"name": "Ann", "parameters": {"age": 3}}',
        '{"name": "refund", "description": "Refunds.", "parameters": {"type": "object"}}',
        '```json\n{"name": "refund", "parameters": {"order": 7}}\n```',
        "```python\nrefund(7)\n```",
        "print(7)",
        "refund(order) is what I would call.",
        "Wrap a call in `<tool_call>` tags.",
        "Models close with </think> and go on.",
        "It writes <think>a thought</think> first.",
        "```\n</think>\n```",
        "<function=other>\n</function>",
    ],
)
def test_prose_stays_as_it_is(text):
    assert parse_reply(text, TOOLS) == Action(text)


@pytest.mark.parametrize("text", ['{"name": "Ann"}', '{"name": "Ann", age: 3}'])
def test_a_sampled_answer_in_json_is_no_call(text, chat_of):
    chat = chat_of("llama3_1")
    assert chat.transcript(TOOLS).reply(chat.encode_text(text)) == Action(text)


@SYNTAXES
def test_a_tag_in_an_argument_ends_no_thought(syntax):
    action = Action("", (ToolCall("find_order", {"customer": "a\n</think>\nb"}),))
    assert parse_reply(syntax(TOOLS).write(action), TOOLS) == action


def test_a_call_in_a_thought_is_not_made():
    assert parse_reply(f"{xml('refund')}\n</think>\nNo.", TOOLS) == Action("No.", (), xml("refund"))


@pytest.mark.parametrize(
    "text",
    [
        '<tool_call>{"name": "find_order", "args": {"customer": "Ann"}}</tool_call>',
        '<tool_call>{"function": {"name": "find_order", "input": {"customer": "Ann"}}}</tool_call>',
        "<function=find_order>\n<parameter=customer>Ann</parameter>\n</function>",
        '<function=find_order>{"customer": "Ann"}</function>',
    ],
)
def test_other_spellings_keep_their_arguments(text):
    assert parse_reply(text, TOOLS) == Action("", (FIND,))


@pytest.mark.parametrize(
    "text",
    [
        '<tool_call>{"name": "refund", "order": 7}</tool_call>',
        '<tool_call>{"name": "", "arguments": {}}</tool_call>',
        "<tool_call>refund<arg_key>order</arg_key><arg_value>7</arg_value></tool_call>",
        "<tool_call>\n<function=refund>\n<parameter=order>\n7\n</parameter>",
        xml("refund", order=7, notify=True).replace("</parameter>", "", 1),
        xml("refund", order=7, notify=8).replace("notify", "order"),
        '[TOOL_CALLS]refund[ARGS]{"order": ',
        '{"name": "refund", "parameters": {"order": ',
        "refund(order=7",
    ],
)
def test_a_broken_call_is_malformed_also_once_it_is_stored(text):
    action = parse_reply(text, TOOLS)
    for (call,) in (action.calls, Action.from_message(action.to_message(0)).calls):
        assert call.error and call.raw == text.strip()


@pytest.mark.parametrize("value", ["NaN", f'"{"a" * 100_000}"'], ids=["nan", "long"])
def test_bare_json_that_only_python_takes_is_not_stored_as_arguments(value):
    action = parse_reply(f'{{"name": "refund", "parameters": {{"order": {value}}}}}', TOOLS)
    assert Action.from_message(action.to_message(0)).calls[0].error


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "007", "007"),
        ({"type": "string"}, "null", "null"),
        ({"type": "string"}, "  a </parameter> b\n", "  a </parameter> b\n"),
        ({"type": "integer"}, "7.0", 7),
        ({"type": "integer"}, "seven", "seven"),
        ({"type": "number"}, "7", 7),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "boolean"}, "False", False),
        ({"type": "array"}, "['a', None]", ["a", None]),
        ({"type": "object"}, '{"a": true}', {"a": True}),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "None", None),
        ({"type": ["string", "null"]}, "7", "7"),
        ({"enum": [1, 2]}, "2", 2),
        ({}, "[1]", [1]),
    ],
)
def test_an_xml_value_has_the_type_of_its_schema(schema, text, value):
    (call,) = parse_reply(xml("f", a=text, unlisted="1"), [tool("f", a=schema)]).calls
    assert repr(call.arguments) == repr({"a": value, "unlisted": "1"})


PIECES = (
    "<tool_call> </tool_call> <function=refund> </function> <parameter=order> </parameter> <think> </think>"
)
PIECES += ' [TOOL_CALLS] [ARGS] <|python_tag|> {"name":"refund" refund( ) { } [ ] 7 ``` \0'


@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(st.lists(st.sampled_from([*PIECES.split(), "\n"]), max_size=10).map("".join))
def test_no_text_gives_a_nameless_call_that_passes_as_sound(text):
    assert all(call.name or call.error for call in parse_reply(text, TOOLS).calls)


def test_many_unclosed_calls_take_linear_time():
    start = time.process_time()
    assert len(parse_reply("<tool_call> <function=a><parameter=x>" * 10_000).calls) == 10_000
    assert time.process_time() - start < 3


def test_the_parser_needs_neither_jax_nor_transformers():
    code = (
        "import sys, agent_rl.chat.replies; sys.exit('jax' in sys.modules or 'transformers' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("variables", [{"enable_thinking": False}, {"reasoning_effort": "none"}])
def test_a_request_varies_its_own_template_only(variables, chat_of):
    chat = chat_of("qwen3")
    varied, own, off = (
        one.transcript().prompt([user("Hi")])
        for one in (chat.varied(variables), chat, chat_of("qwen3", False))
    )
    assert varied == off != own


@pytest.mark.parametrize("name", ["chat_template", "messages", "eos_token", "enable_thinking"])
def test_a_request_cannot_replace_the_template_or_its_tokens(name, chat_of):
    with pytest.raises(UsageError, match=name):
        chat_of("qwen3").varied({name: "x"})
