import copy
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agent_rl.chat import Chat
from agent_rl.episode import Action, ToolCall
from agent_rl.errors import UsageError
from tests.chat.families import (
    COMPACT,
    FAMILIES,
    FIND,
    NAMES,
    NATIVE,
    REFUND,
    TOOLS,
    assistant,
    results,
    system,
    tool,
    user,
    write_folder,
)

NO_SYSTEM = ["gemma", "mistral_v3"]
LISTING = "Tools:\nfind_order(customer): Finds an order.\nrefund(order: int, notify?: bool)"


def rendered(reference, messages, tools=None, **options):
    messages = copy.deepcopy(messages)
    for message in messages:
        for call in message.get("tool_calls", ()):
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    options |= {"add_generation_prompt": True, "date_string": "26 Jul 2024", "return_dict": False}
    return reference.apply_chat_template(messages, tools=tools, **options)


def play(chat, messages, tools=()):
    """Forces each reply. Gives each turn's history, its context as a sampler holds it, and if it is new."""
    transcript, held, turns = chat.transcript(tools), [], []
    for stop in [*(i for i, m in enumerate(messages) if m["role"] == "assistant"), len(messages)]:
        ids, starts = transcript.prompt(messages[:stop])
        held = ids if starts else held + ids
        assert held == transcript.ids
        turns.append((messages[:stop], held, starts))
        if stop < len(messages):
            held = held + transcript.force(messages[stop])
    return turns


def tool_episode(*reasoning):
    first = assistant("", FIND, reasoning=reasoning[0] if reasoning else "")
    second = assistant("", REFUND, reasoning=reasoning[1] if reasoning else "", turn=1)
    opening = [system("Be brief."), user("Refund Ann.")]
    return [*opening, first, *results(first, "order 7"), second, *results(second, "done")]


@pytest.mark.parametrize(
    ("name", "opening"),
    [(name, []) for name in NAMES]
    + [(name, [system("Be brief.")]) for name in NAMES if name not in NO_SYSTEM],
)
def test_three_turns_equal_the_templates_own_rendering(name, opening, chat_of, reference_of):
    messages = [*opening, user("Hello"), assistant("Hello there."), user(" Ann é😀\n"), assistant("Find it")]
    turns = play(chat_of(name), [*messages, user("Then")])
    for history, context, _ in turns:
        if name == "mistral_v3":
            # Its tokenizer splits the reply's first word together with the prompt, which no sampler can.
            assert chat_of(name).decode(context) == chat_of(name).decode(
                rendered(reference_of(name), history)
            )
        else:
            assert context == rendered(reference_of(name), history)
    restarts = name == "qwen3_thinking_2507"
    assert [starts for *_, starts in turns] == [
        True,
        restarts or name == "qwen3",
        restarts or name == "qwen3",
    ]


@pytest.mark.parametrize("name", NATIVE)
def test_native_tool_turns_equal_the_templates_own_rendering(name, chat_of, reference_of):
    turns = play(chat_of(name), tool_episode("Look it up.", "Now refund."), TOOLS)
    for history, context, _ in turns:
        assert context == rendered(reference_of(name), history, TOOLS)
    assert [starts for *_, starts in turns] == [True, False, False]


@pytest.mark.parametrize("name", [name for name in COMPACT if name not in NO_SYSTEM])
def test_compact_tool_turns_are_plain_messages(name, chat_of, reference_of):
    first = assistant("", FIND, REFUND)
    messages = [system("Be brief."), user("Refund Ann."), first, *results(first, "order 7", "done")]
    *_, (_, context, starts) = play(chat_of(name), messages, TOOLS)
    expected = [
        system(f"Be brief.\n{LISTING}"),
        user("Refund Ann."),
        assistant('find_order("Ann")\nrefund(order=7, notify=true)'),
        user("order 7\ndone"),
    ]
    assert context == rendered(reference_of(name), expected)
    assert not starts


@pytest.mark.parametrize("name", NO_SYSTEM)
def test_a_template_without_a_system_role_gets_it_in_the_first_user_turn(name, chat_of, reference_of):
    ids, _ = chat_of(name).transcript(TOOLS).prompt([system("Be brief."), user("One"), user("Two")])
    assert ids == rendered(reference_of(name), [user(f"Be brief.\n{LISTING}\n\nOne\n\nTwo")])


@pytest.mark.parametrize("thinking", [None, True, False])
@pytest.mark.parametrize("with_tools", [True, False])
def test_each_action_has_the_context_that_qwen3_would_be_served(thinking, with_tools, chat_of, reference_of):
    thoughts = ("", "") if thinking is False else ("First thought.", "Second thought.")
    chatting = [user("A"), assistant("B", reasoning=thoughts[0]), user("C")]
    chatting += [assistant("D", reasoning=thoughts[1]), user("E")]
    messages, tools = (tool_episode(*thoughts), TOOLS) if with_tools else (chatting, None)
    options = {} if thinking is None else {"enable_thinking": thinking}
    turns = play(chat_of("qwen3", thinking), messages, tools or ())
    for history, context, _ in turns:
        assert context == rendered(reference_of("qwen3"), history, tools, **options)
    # Qwen3 keeps reasoning only between tool calls, and never keeps the empty thought of a prompt.
    keeps = with_tools and thinking is not False
    assert [starts for *_, starts in turns] == [True, not keeps, not keeps]


@pytest.mark.parametrize("name", ["smollm2", "tiny", "qwen2_5", "llama3_2", "gemma3", "mistral"])
def test_a_non_canonical_split_and_trimmed_spaces_survive_into_the_next_turn(name, chat_of):
    chat = chat_of(name)
    spelled = [index for character in "  Hello there \n" for index in chat.encode_text(character)]
    assert spelled != chat.encode_text("  Hello there \n")
    transcript = chat.transcript()
    first, _ = transcript.prompt([user("Hi")])
    action = transcript.reply([*spelled, chat.stop_ids[0]])
    appended, starts = transcript.prompt([user("Hi"), action.to_message(0), user("More")])
    assert (action.text, starts) == ("Hello there", False)
    assert transcript.ids == [*first, *spelled, chat.stop_ids[0], *appended]


@pytest.mark.parametrize("ending", ["<|im_end|>", "<|endoftext|>", ""])
def test_the_end_marker_is_appended_unless_it_was_sampled(ending, tmp_path, chat_of):
    chat = chat_of("qwen2_5")
    chat.save(tmp_path)
    vocabulary = {chat.decode([index]): index for index in range(500)}
    (tmp_path / "config.json").write_text(json.dumps({"eos_token_id": vocabulary["<|endoftext|>"]}))
    transcript = Chat.load(tmp_path).transcript()
    transcript.prompt([user("Hi")])
    action = transcript.reply(chat.encode_text("Hello") + ([vocabulary[ending]] if ending else []))
    appended, _ = transcript.prompt([user("Hi"), action.to_message(0), user("More")])
    rest = "\n<|im_start|>user\nMore<|im_end|>\n<|im_start|>assistant\n"
    assert action == Action("Hello")
    assert chat.decode(appended) == ("" if ending == "<|im_end|>" else "<|im_end|>") + rest


def test_a_reply_is_read_up_to_its_first_stop_string_and_kept_whole(chat_of):
    chat = chat_of("tiny")
    transcript = chat.transcript(TOOLS)
    first, _ = transcript.prompt([user("Hi")])
    sampled = chat.encode_text('find_order("Ann")\nOb')
    action = transcript.reply(sampled, stop_strings=["Ob", "\n", "absent"])
    message = action.to_message(0)
    appended, _ = transcript.prompt([user("Hi"), message, *results(message, "7")])
    assert action == Action("", (FIND,))
    assert transcript.ids == first + sampled + appended
    assert chat.decode(appended) == "<|end|><|user|>7<|end|><|assistant|>"


@pytest.mark.parametrize("name", NATIVE[:1] + ["mistral_medium_3_5", "tiny"])
def test_other_call_ids_and_argument_spelling_continue_the_segment(name, chat_of):
    transcript = chat_of(name).transcript(TOOLS)
    transcript.prompt([user("Hi")])
    transcript.force(assistant("", REFUND))
    echoed = assistant("", REFUND, turn=5) | {"content": None}
    echoed["tool_calls"][0]["function"]["arguments"] = '{"notify":true,"order":7}'
    assert transcript.prompt([user("Hi"), echoed, *results(echoed, "done")])[1] is False


@pytest.mark.parametrize("name", ["smollm2", "gemma3"])
@pytest.mark.parametrize(
    "change", ["window", "window at a reply", "edited prompt", "other reply", "no reply"]
)
def test_a_changed_history_starts_a_segment(name, change, chat_of):
    transcript = chat_of(name).transcript()
    messages = [system("Rules"), user("One")]
    transcript.prompt(messages)
    if change != "no reply":
        transcript.force(assistant("Two"))
    messages += [assistant("Other" if change == "other reply" else "Two"), user("Three")]
    if change.startswith("window"):
        del messages[1 : 3 if change == "window" else 2]
    if change == "edited prompt":
        messages[1]["content"] = "Edited"
    assert transcript.prompt(messages) == chat_of(name).transcript().prompt(messages)
    assert transcript.ids == chat_of(name).transcript().prompt(messages)[0]


@pytest.mark.parametrize("name", NAMES)
def test_control_tokens_in_untrusted_text_stay_text(name, chat_of, reference_of):
    chat, reference = chat_of(name), reference_of(name)
    specials = [token.content for token in reference.added_tokens_decoder.values() if token.special]
    tags = [tag for tag in ("<tool_call>", "</tool_response>") if tag in reference.get_added_vocab()]
    controls = set(reference.convert_tokens_to_ids(specials + tags))

    def context(text):
        call = assistant(text, ToolCall("look", {"at": text}))
        tools = [tool("look", text, at={"type": "string", "description": text})]
        messages = [system(text), user(text), assistant(text), user(text), assistant("", FIND)]
        messages += results(messages[-1], text) + [call, *results(call, text)]
        return chat.hinted(chat.transcript(tools).prompt(messages)[0], text)

    hostile = "".join(specials + tags)
    clean, attacked = context("x"), context(hostile)
    assert [i for i in attacked if i in controls] == [i for i in clean if i in controls]
    assert chat.decode(attacked).count(hostile) >= 6


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    "action",
    [
        Action("All done.\nBye"),
        Action(""),
        Action("", (FIND,)),
        Action("Let me see.", (FIND,)),
        Action("", (FIND, REFUND)),
        Action("", (ToolCall("find_order", {"customer": 'A"\n</tool_call><|im_end|></s><|eot_id|>é😀'}),)),
    ],
)
def test_a_forced_reply_reads_back_as_the_same_action(name, action, chat_of):
    chat = chat_of(name)
    transcript = chat.transcript(TOOLS)
    context, _ = transcript.prompt([user("Hi")])
    ids = transcript.force(action.to_message(0))
    assert transcript.reply(ids) == action
    assert [index for index in ids if index in chat.stop_ids] == ids[-1:]
    assert transcript.ids == context + ids


@pytest.mark.parametrize(
    ("name", "thinking", "text", "action"),
    [
        ("qwen3", True, "<think>\nHmm.\n</think>\n\nYes", Action("Yes", reasoning="Hmm.")),
        ("qwen3", True, "<think>\n<tool_call> cut", Action(reasoning="<tool_call> cut")),
        ("qwen3", False, "Yes", Action("Yes")),
        ("qwen3_thinking_2507", None, "Hmm.\n</think>\n\nYes", Action("Yes", reasoning="Hmm.")),
        ("mistral_medium_3_5", None, "[THINK]Hmm.[/THINK]Yes", Action("Yes", reasoning="Hmm.")),
        ("qwen2_5", None, "<think>a</think>b", Action("<think>a</think>b")),
    ],
)
def test_reasoning_is_split_off_where_the_template_knows_it(name, thinking, text, action, chat_of):
    chat = chat_of(name, thinking)
    assert chat.transcript(TOOLS).reply(chat.encode_text(text)) == action
    assert chat.transcript(TOOLS).reply(chat.transcript(TOOLS).force(action.to_message(0))) == action


@pytest.mark.parametrize(("name", "thinks"), [("qwen3_thinking_2507", True), ("qwen3_instruct_2507", False)])
def test_a_template_without_a_switch_refuses_the_mode_that_it_lacks(name, thinks, chat_of):
    asked, unset = (chat_of(name, thinking).transcript().prompt([user("Hi")]) for thinking in (thinks, None))
    assert asked == unset
    with pytest.raises(UsageError, match="Thinking cannot be turned"):
        chat_of(name, not thinks)


def test_with_thinking_off_a_forced_reply_leaves_out_its_reasoning(chat_of):
    chat = chat_of("qwen3", False)
    assert chat.decode(chat.transcript().force(assistant("Yes", reasoning="Hmm."))) == "Yes<|im_end|>"


@pytest.mark.parametrize(("name", "text"), [("tiny", "f(1)"), ("qwen2_5", '<tool_call>{"name": "f"}')])
def test_without_tools_nothing_is_a_call(name, text, chat_of):
    assert chat_of(name).transcript().reply(chat_of(name).encode_text(text)) == Action(text)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("tiny", 'find_order("Ann'),
        ("qwen3", '<tool_call>\n{"name": "refund", oops}\n</tool_call>'),
        ("llama3_1", '{"name": "refund", "parameters": {'),
        ("mistral_medium_3_5", "[TOOL_CALLS]refund[ARGS]{oops"),
    ],
)
def test_a_new_segment_shows_a_malformed_call_as_it_was_written(name, text, chat_of, reference_of):
    chat = chat_of(name)
    sampled = [*reference_of(name).encode(text, add_special_tokens=False), chat.stop_ids[0]]
    message = chat.transcript(TOOLS).reply(sampled).to_message(0)
    ids, _ = chat.transcript(TOOLS).prompt([user("Hi"), message, *results(message, "Bad call")])
    assert any(ids[start : start + len(sampled)] == sampled for start in range(len(ids)))


@pytest.mark.parametrize("name", [name for name in NAMES if name != "smollm2"])
@settings(max_examples=15, deadline=None, derandomize=True, database=None)
@given(data=st.data())
def test_any_sampled_ids_can_be_answered(name, data, chat_of, reference_of):
    chat, reference = chat_of(name), reference_of(name)
    fragments = ['{"name": "refund"', ', "parameters": 3}', "}", "\n", "refund(", "7)", "<think>", "</think>"]
    chunks = st.one_of(
        st.integers(0, len(reference) + 5).map(lambda index: [index]),
        st.sampled_from(sorted(reference.added_tokens_decoder)).map(lambda index: [index]),
        st.sampled_from(fragments).map(chat.encode_text),
    )
    transcript, messages = chat.transcript(TOOLS), [user("Hi")]
    transcript.prompt(messages)
    for turn in range(2):
        action = transcript.reply(sum(data.draw(st.lists(chunks, max_size=6)), []))
        before, message = transcript.ids, action.to_message(turn)
        answers = results(message, *["Result"] * len(action.calls)) if action.calls else [user("Result")]
        messages += [message, *answers]
        ids, starts = transcript.prompt(messages)
        assert "Result" in chat.decode(ids)
        assert transcript.ids == (ids if starts else before + ids)
        assert not starts or name.startswith(("qwen3", "gemma4"))


# Ours, with the demands of Mistral's 2024 templates: calls in a list, ids of nine characters, and
# turns that alternate once calls and results are left out.
CALL_LIST_TEMPLATE = """
{%- for m in messages if m.role != "tool" and not m.tool_calls %}
    {%- if m.role != loop.cycle("user", "assistant") %}{{ raise_exception("out of turn") }}{% endif %}
{%- endfor %}
{%- if tools %}[AVAILABLE_TOOLS]{{ tools | tojson }}[/AVAILABLE_TOOLS]{% endif %}
{%- for m in messages %}
    {%- if m.role == "user" %}[INST]{{ m.content }}[/INST]
    {%- elif m.tool_calls %}[TOOL_CALLS]{{ m.tool_calls | map(attribute="function") | list | tojson }}</s>
    {%- elif m.role == "assistant" %}{{ m.content }}</s>
    {%- elif m.tool_call_id | length != 9 %}{{ raise_exception("bad id") }}
    {%- else %}[TOOL_RESULTS]{{ m.content }}[/TOOL_RESULTS]
    {%- endif %}
{%- endfor %}"""


def test_a_template_with_call_lists_takes_foreign_ids_bad_calls_and_a_user_after_a_result(tmp_path):
    chat = Chat.load(write_folder(FAMILIES["mistral_medium_3_5"], CALL_LIST_TEMPLATE, tmp_path))
    good, bad = assistant("", FIND), assistant("", ToolCall("refund", error="bad", raw="[TOOL_CALLS]oops"))
    good["tool_calls"][0]["id"] = "call_from_another_server"
    messages = [user("Hi"), bad, *results(bad, "Bad"), good, *results(good, "7"), user("Thanks")]
    turns = play(chat, messages, TOOLS)
    assert [starts for *_, starts in turns] == [True, False, False]
    assert chat.decode(chat.hinted(turns[-1][1], "Hint")).partition("[/AVAILABLE_TOOLS]")[2] == (
        "[INST]Hint\n\nHi[/INST][TOOL_CALLS]oops</s>[INST]Bad[/INST]"
        '[TOOL_CALLS][{"name": "find_order", "arguments": {"customer": "Ann"}}]</s>'
        "[TOOL_RESULTS]7[/TOOL_RESULTS]</s>[INST]Thanks[/INST]"
    )


def test_content_parts_and_the_developer_role_read_like_plain_messages(chat_of):
    parts = [{"role": "developer", "content": "Rules"}, user([{"type": "text", "text": "Hi"}])]
    chat = chat_of("tiny")
    assert chat.transcript().prompt(parts) == chat.transcript().prompt([system("Rules"), user("Hi")])


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([], "no messages"),
        ([{"role": "usr", "content": "Hi"}], "Did you mean 'user'"),
        ([user([{"type": "image_url"}])], "must be text, but it holds 'image_url'"),
        ([user([{"type": "text", "text": "Hi"}, {"type": "image", "text": None}])], "holds 'image'"),
        ([user("Hi") | {"images": ["a.png"]}], "holds 'image'"),
        ([system("Rules")], "no first user message"),
    ],
)
def test_messages_that_cannot_be_rendered_are_refused_by_cause(messages, cause, chat_of):
    with pytest.raises(UsageError, match=cause):
        chat_of("llama3_2").transcript(TOOLS).prompt(messages)
