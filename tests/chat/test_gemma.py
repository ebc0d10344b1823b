"""Gemma 4's results are part of the model's turn, and its templates changed with each revision."""

import time

import pytest

from agent_rl.chat.gemma_calls import Gemma
from agent_rl.episode import Action, ToolCall
from tests.chat.families import FIND, REFUND, TOOLS, assistant, results, tool, user

CALL = '<|tool_call>call:find_order{customer:<|"|>Ann<|"|>}<tool_call|>'
RESULT = 'response:find_order{value:<|"|>7<|"|>}<tool_response|>'
STRING = {"type": "string"}


def parsed(value, schema):
    return Gemma([tool("f", a=schema)]).parse(f"<|tool_call>call:f{{a:{value}}}<tool_call|>")[1][0]


@pytest.mark.parametrize(
    ("text", "schema", "value"),
    [
        ("7", {"type": "integer"}, 7),
        ("-1e-07", {}, -1e-7),
        ("01234", STRING, "01234"),
        ("true", {"type": ["string", "null"]}, "true"),
        ("None", STRING, None),
        ('<|"|>7<|"|>', {}, "7"),
        ('<|"|> a,b:}\\n"\n<tool_call|><|"|>', STRING, ' a,b:}\\n"\n<tool_call|>'),
        ("[{b c:1,d:1}]", {"items": {"properties": {"d": STRING}}}, [{"b c": 1, "d": "1"}]),
    ],
)
def test_a_value_is_read_as_it_is_written_unless_only_text_fits(text, schema, value):
    assert repr(parsed(text, schema)) == repr(ToolCall("f", {"a": value}))


@pytest.mark.parametrize(
    "text", ["Ann", "7 8", "NaN", "1e999", '<|"|>open', "1,a:2", "1,b", "", "[1,,2]", "[" * 5000], ids=len
)
def test_a_value_that_could_be_misread_makes_a_malformed_call(text):
    call = parsed(text, {})
    assert call.error and (call.name, call.raw) == ("f", f"<|tool_call>call:f{{a:{text}}}<tool_call|>")


def test_many_unclosed_calls_take_linear_time():
    start = time.process_time()
    assert len(Gemma().parse("<|tool_call>call:a{x:[" * 10_000)[1]) == 10_000
    assert time.process_time() - start < 3


def answered(chat, reference, text):
    """The action in a sampled text, the next prompt's text, and whether that starts a segment."""
    transcript = chat.transcript(TOOLS)
    transcript.prompt([user("Hi")])
    action = transcript.reply(reference.encode(text, add_special_tokens=False))
    message = action.to_message(0)
    ids, starts = transcript.prompt([user("Hi"), message, *results(message, "7")])
    return action, chat.decode(ids), starts


@pytest.mark.parametrize(
    ("ending", "appended"), [("<|tool_response>", RESULT), ("", f"<|tool_response>{RESULT}")]
)
def test_a_call_hands_over_to_its_result_within_the_turn(ending, appended, chat_of, reference_of):
    got = answered(chat_of("gemma4_v5"), reference_of("gemma4_v5"), f"Let me see.\n{CALL}{ending}")
    assert got == (Action("Let me see.", (FIND,)), appended, False)


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        (f"Let me see.{CALL}<turn|>", f"Let me see.{CALL}<|tool_response>{RESULT}"),
        (
            "<|tool_call>oops<|tool_response>",
            "<|tool_call>oops<turn|>\n<|turn>user\n7<turn|>\n<|turn>model\n",
        ),
    ],
)
def test_a_reply_that_ends_otherwise_than_the_template_starts_a_segment(text, shown, chat_of, reference_of):
    _, prompt, starts = answered(chat_of("gemma4_v5"), reference_of("gemma4_v5"), text)
    assert starts and prompt.endswith(f"Hi<turn|>\n<|turn>model\n{shown}")


def test_each_text_stays_before_its_own_calls(chat_of):
    chat = chat_of("gemma4_v5")
    bad = assistant("One.", ToolCall("refund", error="bad", raw="<|tool_call>oops"))
    two, last = assistant("Two <|tool_call>.", REFUND, FIND, turn=1), assistant("Three.", FIND, turn=2)
    messages = [user("Hi"), bad, *results(bad, "?"), two, *results(two, "7", "7"), last, *results(last, "7")]
    prompt = chat.decode(chat.transcript(TOOLS).prompt(messages)[0])
    assert "model\nOne.\n<|tool_call>oops<turn|>" in prompt
    assert "model\nTwo <|tool_call>.<|tool_call>call:refund" in prompt
    assert prompt.endswith(f"{RESULT}Three.{CALL}<|tool_response>{RESULT}")


@pytest.mark.parametrize(("reasoning", "text"), [("Hm.", "Hm.\n<channel|>Done."), ("", "<channel|>Done.")])
def test_after_a_result_the_prompt_opens_the_thought(reasoning, text, chat_of):
    chat, first = chat_of("gemma4_v10", True), assistant("", FIND)
    transcript = chat.transcript(TOOLS)
    ids, _ = transcript.prompt([user("Hi"), first, *results(first, "7")])
    forced = transcript.force(assistant("Done.", reasoning=reasoning))
    assert chat.decode(ids + forced).endswith(f"{RESULT}<|channel>thought\n{text}<turn|>")
    assert transcript.reply(forced) == Action("Done.", reasoning=reasoning)


def test_a_message_that_the_template_joins_to_the_reply_is_not_lost(chat_of):
    transcript = chat_of("gemma4_v5").transcript()
    transcript.prompt([user("Hi")])
    transcript.force(assistant("One."))
    transcript.prompt([user("Hi"), assistant("One."), assistant("Two."), user("More")])
    assert "One.Two.<turn|>" in chat_of("gemma4_v5").decode(transcript.ids)
