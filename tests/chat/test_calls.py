import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agent_rl.chat import compact_texts
from agent_rl.chat.calls import MAX_CALL_CHARACTERS
from agent_rl.chat.compact import Compact
from agent_rl.chat.gemma_calls import Gemma
from agent_rl.chat.json_calls import Hermes, JsonList, Llama, MistralArgs, MistralList
from agent_rl.episode import Action, ToolCall
from tests.chat.families import FIND, REFUND, TOOLS, assistant, results, tool, user

COMPACT = Compact(TOOLS)
NATIVE = [Hermes(), MistralList(), MistralArgs(), Llama(), JsonList(), Gemma()]
every_syntax = pytest.mark.parametrize("syntax", [*NATIVE, COMPACT], ids=lambda syntax: type(syntax).__name__)
quick = settings(max_examples=60, deadline=None, derandomize=True, database=None)

FRAGMENTS = [
    *("<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[ARGS]", "<|python_tag|>", '{"name": "refund"'),
    *(', "arguments": ', ', "parameters": ', "refund(", "order=", "1e999", '"\\ud83d"', "NaN", "**", "null"),
    *("<|tool_call>", "<|tool_call>call:refund{", "<tool_call|>", '<|"|>', "order:"),
    *"{}[]()\"'\\,;\n 7\0",
]
NOISE = st.lists(st.one_of(st.sampled_from(FRAGMENTS), st.text(max_size=2)), max_size=10).map("".join)
SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | NOISE
VALUES = SCALARS | st.lists(SCALARS, max_size=2) | st.dictionaries(NOISE, SCALARS, max_size=2)
KEYS = st.sampled_from(["customer", "from", "max-age", "a b", "2nd"])
CALLS = st.builds(
    ToolCall, st.sampled_from(["find_order", "a.b-c"]), st.dictionaries(KEYS, VALUES, max_size=2)
)

FIND_JSON = '{"name": "find_order", "arguments": {"customer": "Ann"}}'


@every_syntax
@quick
@given(text=st.sampled_from(["", "Let me see."]), calls=st.lists(CALLS, max_size=2).map(tuple))
def test_written_calls_read_back(syntax, text, calls):
    assert syntax.parse(syntax.write(Action(text, calls))) == (text, calls)


@every_syntax
@quick
@given(text=NOISE)
def test_any_text_parses_to_calls_that_a_log_keeps(syntax, text):
    action = Action(*syntax.parse(text))
    stored = json.dumps(action.to_message(0), ensure_ascii=False, allow_nan=False).encode()
    back = Action.from_message(json.loads(stored))
    assert [(c.name, c.arguments, c.raw) for c in back.calls] == [
        (c.name, c.arguments, c.raw) for c in action.calls
    ]


@pytest.mark.parametrize(
    ("syntax", "text", "prose", "calls"),
    [
        (
            COMPACT,
            "Sure.\n  find_order('Ann')  \nrefund(7, notify=True)\nDone (I think)",
            "Sure.\nDone (I think)",
            2,
        ),
        (COMPACT, 'find_order(customer = """Ann""") # why\r\nrefund(7, true,)', "", 2),
        (COMPACT, 'I will call find_order("Ann")', 'I will call find_order("Ann")', 0),
        (Hermes(), f"Sure.<tool_call>{FIND_JSON}</tool_call> Wait.", "Sure.\nWait.", 1),
        (Hermes(), f"<tool_call>\n{FIND_JSON}\n", "", 1),
        (Hermes(), r'<tool_call>{"name": "find_order", "arguments": "{\"customer\": \"Ann\"}"}', "", 1),
        (Llama(), f"<|python_tag|>{FIND_JSON}; " + Llama().spell(REFUND), "", 2),
        (Llama(), '{"type": "function", "name": "find_order", "parameters": {"customer": "Ann"}}', "", 1),
        (Llama(), '{"name": "Ann", "age": 3}', '{"name": "Ann", "age": 3}', 0),
        (MistralList(), f'[TOOL_CALLS] [{FIND_JSON[:-1]}, "id": "abcdefghi"}}]', "", 1),
        (JsonList(), f"<tool_call>[\n{FIND_JSON}\n]</tool_call>", "", 1),
        (JsonList(), "<tool_call>[]</tool_call>", "<tool_call>[]</tool_call>", 0),
        (Gemma(), '<|tool_call>call:find_order{ "customer": "Ann" }<tool_call|><|tool_response>', "", 1),
        (MistralArgs(), '[TOOL_CALLS]find_order[CALL_ID]abcdefghi[ARGS]{"customer": "Ann"}', "", 1),
    ],
)
def test_calls_are_read_as_models_write_them(syntax, text, prose, calls):
    assert syntax.parse(text) == (prose, (FIND, REFUND)[:calls])


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('find_order("Ann"', "one line"),
        ("find_order(Ann)", "literal"),
        ('find_order(open("file").read())', "literal"),
        ('find_order("Ann")("Bob")', "literal"),
        ('find_order(**{"customer": "Ann"})', "literal"),
        ("refund({1, 2})", "literal"),
        ("refund(1e999)", "literal"),
        ("refund(9**9**9)", "literal"),
        pytest.param("refund(" + "[" * 5000 + "]" * 5000 + ")", "literal", id="deep"),
        pytest.param("refund(" + "-" * 50_000 + "1)", "literal", id="signs"),
        pytest.param(f'refund("{"a" * MAX_CALL_CHARACTERS}")', "longer than", id="long"),
        ('find_order("Ann", "Bob")', "too many arguments for find_order(customer)"),
        ("refund(7, order=7)", "twice"),
    ],
)
def test_a_bad_line_is_a_malformed_call_and_spares_the_next(line, cause):
    _, (bad, good) = COMPACT.parse(f'{line}\nfind_order("Ann")')
    assert (bad.name, bad.raw, good) == (line.partition("(")[0], line, FIND)
    assert cause in bad.error


@pytest.mark.parametrize("syntax", NATIVE, ids=lambda syntax: type(syntax).__name__)
@pytest.mark.parametrize(
    "arguments", ['{"order": ', "[7]", '{"order": NaN}', "[" * 5000], ids=lambda a: a[:12]
)
def test_bad_json_is_a_malformed_call_and_spares_the_next(syntax, arguments):
    _, (bad, good) = syntax.parse(syntax.write(Action("", (ToolCall("refund", {}, "bad", arguments), FIND))))
    assert (bad.name, good) == ("refund", FIND)
    assert bad.error and arguments.strip() in bad.raw


def test_an_unknown_tool_is_left_for_the_environment_to_refuse():
    assert COMPACT.parse("fly(1, to='Rome')") == ("", (ToolCall("fly", {"arg0": 1, "to": "Rome"}),))


def test_the_listing_says_only_what_is_not_the_default():
    search = tool(
        "search",
        "Finds\n  things.",
        required=["query", "sort"],
        query={"type": "string", "description": "Some words"},
        sort={"type": "string", "enum": ["new", "old"]},
        tags={"type": "array", "items": {"type": "string"}},
        limit={"anyOf": [{"type": "integer"}, {"type": "null"}]},
        near={"type": "object", "properties": {"x": {"type": ["number", "string"]}}, "required": ["x"]},
    )
    assert Compact([search, {"type": "function", "function": {"name": "stop"}}]).listing() == (
        'Tools:\nsearch(query (Some words), sort: "new"|"old", tags?: [str], limit?: int|null, '
        "near?: {x: float|str}): Finds things.\nstop()"
    )


def test_compact_texts_are_what_the_prompt_shows(chat_of):
    call = assistant("Sure.", FIND)
    messages = [user("Hi"), call, *results(call, "order 7")]
    texts = compact_texts(messages, TOOLS)
    prompt = chat_of("tiny").decode(chat_of("tiny").transcript(TOOLS).prompt(messages)[0])
    assert texts[1:] == ["Hi", 'Sure.\nfind_order("Ann")', "order 7"]
    assert all(f"|>{text}<|end|>" in prompt for text in texts)
