"""What is particular to a family's templates, and every published revision of the current ones."""

import json
import shutil

import pytest

from agent_rl.chat import Chat
from agent_rl.episode import Action, ToolCall
from tests.chat.families import (
    FAMILIES,
    FIND,
    REFUND,
    REVISIONS,
    TOOLS,
    assistant,
    results,
    system,
    tool,
    user,
    write_folder,
)
from tests.chat.test_transcript import play, rendered, tool_episode

CURRENT = [*REVISIONS, "qwen3_8", "gemma4_v5"]
NEVER_THINK = ("qwen3_coder", "qwen3_instruct")
MODES = [(n, on) for n in CURRENT for on in (False, True) if not (on and n.startswith(NEVER_THINK))]
# Whether the prompts after the first result, the second result and the user's next message start a segment.
SEGMENTS = {
    ("qwen3_5_think", True): [False, False, True],
    ("qwen3_5_think", False): [False, False, True],
    ("qwen3_6", True): [False, False, True],
    ("qwen3_6", False): [False, False, True],
    ("qwen3_8", True): [False, False, False],
    ("qwen3_8", False): [False, False, False],
    ("qwen3_coder_next", False): [False, False, False],
    ("gemma4_v5", True): [False, False, True],
    ("gemma4_v5", False): [False, False, False],
    ("gemma4_v10", True): [False, False, True],
    ("gemma4_v10", False): [True, False, False],
}


@pytest.mark.parametrize(("name", "thinking"), MODES)
def test_each_action_has_the_context_that_it_would_be_served(name, thinking, chat_of, reference_of):
    thought = "Hm." if thinking else ""
    messages = [*tool_episode(thought, thought), assistant("Done.", reasoning=thought), user("Thanks")]
    turns = play(chat_of(name, thinking), messages, TOOLS)
    for history, context, _ in turns:
        assert context == rendered(reference_of(name), history, TOOLS, enable_thinking=thinking)
    if (name, thinking) in SEGMENTS:
        assert [starts for *_, starts in turns[1:]] == SEGMENTS[name, thinking]


@pytest.mark.parametrize(("name", "thinking"), MODES)
def test_values_of_every_type_come_back_as_the_template_wrote_them(name, thinking, chat_of):
    kinds = {"code": "string", "text": "string", "count": "integer", "sure": "boolean", "rows": "array"}
    schemas = {key: {"type": kind} for key, kind in (kinds | {"limit": ["number", "null"]}).items()}
    values = {"code": "007", "text": " a\n\n{b: 'é'}\n", "count": 7, "sure": False, "limit": None}
    action = Action("Sure.", (ToolCall("save", values | {"rows": [{"a": [0.5, True, "1"]}]}), FIND))
    transcript, first = chat_of(name, thinking).transcript([tool("save", **schemas)]), assistant("", FIND)
    for history in ([user("Hi")], [user("Hi"), first, *results(first, "7")]):
        transcript.prompt(history)
        assert transcript.reply(transcript.force(action.to_message(1))) == action


@pytest.mark.parametrize(("effort", "ending"), [("none", "</think>\n\n"), ("low", "assistant\n<think>\n")])
def test_an_effort_switches_thinking_where_the_template_reads_both(effort, ending, chat_of):
    chat = chat_of("qwen3_8", effort == "none").varied({"reasoning_effort": effort})
    prompt = chat.decode(chat.transcript().prompt([user("Hi")])[0])
    assert prompt.endswith(ending) and ("set to low" in prompt) == (effort == "low")


@pytest.mark.parametrize("name", ["llama3_1", "llama3_2"])
def test_a_llama_call_has_one_end_marker(name, folder_of, reference_of, tmp_path):
    folder, reference = shutil.copytree(folder_of(name), tmp_path / "model"), reference_of(name)
    end = reference.convert_tokens_to_ids("<|eom_id|>")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": end}))
    chat = Chat.load(folder)
    transcript = chat.transcript(TOOLS)
    transcript.prompt([user("Hi")])
    message = transcript.reply([*transcript.force(assistant("", FIND))[:-1], end]).to_message(0)
    assert not transcript.prompt([user("Hi"), message, *results(message, "7")])[1]
    assert '"Ann"}}<|eom_id|><|start_header_id|>ipython' in chat.decode(transcript.ids)


def test_smollm2s_own_syntax_needs_nothing_of_its_template(folder_of, reference_of):
    chat, first = Chat.load(folder_of("smollm2"), tool_syntax="json_list"), assistant("", FIND, REFUND)
    messages = [system("Be brief."), user("Hi"), first, *results(first, "7", "done")]
    *_, (_, context, starts) = play(chat.varied({"unused": 1}), messages, TOOLS)
    calls = json.dumps([{"name": call.name, "arguments": call.arguments} for call in (FIND, REFUND)])
    listing = chat.decode(context).partition("system\n")[2].partition("<|im_end|>")[0]
    assert listing.startswith("Be brief.\n") and f"<tools>{json.dumps(TOOLS)}</tools>" in listing
    expected = [system(listing), user("Hi"), assistant(f"<tool_call>{calls}</tool_call>"), user("7\ndone")]
    assert context == rendered(reference_of("smollm2"), expected) and not starts


NEMO, SMALL = "mistralai-Mistral-Nemo-Instruct-2407", "Mistral-Small-3.2-24B-Instruct-2506"


@pytest.fixture
def mistral(test_data, tmp_path):
    """The chat and the reference of a published template that trl lacks."""
    from transformers import PreTrainedTokenizerFast

    def load(name):
        if not (path := test_data / "templates" / f"{name}.jinja").exists():
            pytest.skip(f"needs templates/{name}.jinja from llama.cpp in AGENT_RL_TEST_DATA")
        family = FAMILIES["mistral_medium_3_5"] | {"added": ["[CALL_ID]", "[TOOL_CONTENT]"]}
        folder = write_folder(family, path.read_text(encoding="utf-8"), tmp_path)
        return Chat.load(folder), PreTrainedTokenizerFast.from_pretrained(folder)

    return load


@pytest.mark.parametrize("name", [NEMO, SMALL])
def test_mistrals_tool_turns_equal_the_templates_own_rendering(name, mistral):
    chat, reference = mistral(name)
    turns = play(chat, tool_episode(), TOOLS)
    for history, context, _ in turns:
        if name == NEMO:  # Left to itself, it would drop the system message after the first result.
            history = [user("Be brief.\n\nRefund Ann."), *history[2:]]
        assert context == rendered(reference, history, TOOLS)
    assert [starts for *_, starts in turns] == [True, False, False]


@pytest.mark.parametrize("name", [NEMO, SMALL])
def test_mistrals_results_carry_the_ids_that_the_model_chose(name, mistral):
    chat, reference = mistral(name)
    own = assistant("", FIND, REFUND)
    own["tool_calls"][0]["id"], own["tool_calls"][1]["id"] = "c00000001", "Ab3dEf6hI"
    opening = [user("Hi")] if name == NEMO else [system("Be brief."), user("Hi")]
    transcript = chat.transcript(TOOLS)
    transcript.prompt(opening)
    action = transcript.reply(transcript.force(own))
    message = action.to_message(0)
    assert not transcript.prompt([*opening, message, *results(message, "7", "done")])[1]
    assert action.calls == (FIND, REFUND)
    assert transcript.ids == rendered(reference, [*opening, own, *results(own, "7", "done")], TOOLS)
