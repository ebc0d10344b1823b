"""A turn renders an excerpt and encodes what is new. Its ids must be those of doing it all again."""

import concurrent.futures
import copy
import functools
import json
import random
import sys
import warnings

import pytest
from tokenizers import AddedToken, Tokenizer

from agent_rl.chat import Chat, Transcript
from agent_rl.chat.codec import Codec
from agent_rl.chat.rendering import Rendering
from agent_rl.chat.template import Template
from agent_rl.chat.transcript import pack
from agent_rl.episode import ToolCall
from agent_rl.errors import UsageError
from tests.chat.families import (
    FIND,
    NAMES,
    QWEN,
    REFUND,
    REVISIONS,
    TOOLS,
    assistant,
    results,
    system,
    user,
    write_folder,
)

# These build another list of messages, or search the whole of it for each message.
NOT_LOCAL = ("gemma4", "mistral_v2", "mistral_medium_3_5")
WORDS = ["Hello there.", "", " ", "\n", "MAGIC", "é😀", "\ufdd0", "order 7", "<think>", "</think>", "x" * 40]


class Whole(Transcript):
    """Shapes, renders and encodes each history from its first message."""

    def prompt(self, messages):
        template, seen = self._template, len(self._messages)
        shaped = [template.shape(message, template.syntax(self._tools)) for message in messages]
        text = template.prompt(shaped, template.listed(self._tools))
        appended = self._appended(messages[seen:], text, None) if messages[:seen] == self._messages else None
        ids = self._codec.encode(text) if appended is None else appended
        self._context = pack(ids if appended is None else self.ids + ids)
        self._messages, self._reply = copy.deepcopy(messages), None
        self._rendering = Rendering(template, (), text=text)
        return ids, appended is None


def outcome(function, *arguments):
    try:
        return function(*arguments)
    except UsageError:
        return None


def compare(chat, seed, turns):
    """Plays a random conversation both ways. Some are all alike, and some are edited or cut as they go."""
    rng, controls = random.Random(seed), list(chat._codec.controls)
    alike, odd, calling = rng.random() < 0.15, rng.choice([0, 0, 0.1]), rng.choice([0, 0.5, 0.85, 1])

    def text():
        if alike:
            return "Go"
        if rng.random() < 0.05:
            return "<tool_response>7</tool_response>"
        return "".join(rng.choices(WORDS + rng.sample(controls, 2), k=rng.randint(1, 3))) + rng.choice(
            ["", "."]
        )

    tools = TOOLS if calling else ()
    fast, plain = chat.transcript(tools), Whole(chat._template, chat._codec, chat.stop_ids, tools)
    messages = [system(text())] * rng.choice([0, 1, 1]) + [user(text())] * rng.choice([1, 1, 2])
    for turn in range(turns):
        expected = outcome(plain.prompt, messages)
        assert outcome(fast.prompt, messages) == expected, (seed, turn)
        assert (fast.ids, fast._rendering.text) == (plain.ids, plain._rendering.text), (seed, turn)
        if expected is None:
            return
        calls = [
            FIND,
            REFUND,
            ToolCall("find_order", {"customer": text()}),
            ToolCall("refund", {}, "bad", "{x"),
        ]
        calls = rng.choices(calls, [3, 3, 3, 1], k=rng.choice([1, 1, 2, 3])) * (rng.random() < calling)
        reply = assistant(text() * rng.randint(0, 1), *calls, reasoning=text() * rng.randint(0, 1), turn=turn)
        if ids := outcome(plain.force, reply):
            assert fast.force(reply) == ids
            if rng.random() < 0.5:  # As if sampled, and perhaps cut short.
                ids = ids[: rng.choice([None, None, -1, len(ids) // 2])]
                reply = plain.reply(ids).to_message(turn)
                assert fast.reply(ids).to_message(turn) == reply
        count = len(reply.get("tool_calls", ()))
        answers = results(reply, *(text() for _ in range(count))) if count else [user(text())]
        messages += [reply, *answers, *[user(text())] * (rng.random() < 0.1)]
        if rng.random() < odd:
            match rng.randrange(6):
                case 0:
                    messages.append(system(text()))
                case 1:
                    messages += [assistant(text()), assistant(text()), user(text())]
                case 2:
                    messages += [assistant(text()), user(text())]
                case 3:
                    rng.choice(messages)["content"] = "Edited"
                case 4:
                    del messages[2:4]
                case 5:
                    del messages[-len(answers) :]


@pytest.mark.parametrize("name", NAMES)
def test_real_templates_give_the_ids_of_the_whole_history(name, chat_of):
    for seed in range(2 if name.startswith(NOT_LOCAL) else 6):
        compare(chat_of(name), f"{name}{seed}", 6 if name.startswith(NOT_LOCAL) else 12)


@pytest.mark.slow
@pytest.mark.parametrize("name", [*NAMES, *REVISIONS])
def test_real_templates_give_those_ids_in_many_longer_conversations(name, chat_of):
    switched = "enable_thinking" in chat_of(name)._template._sources["default"]
    for seed in range(3 if name.startswith(NOT_LOCAL) else 21):
        chat = chat_of(name, [None, True, False][seed % 3] if switched else None)
        compare(chat, seed, 8 if name.startswith(NOT_LOCAL) else 20)


@pytest.mark.parametrize("with_tools", [False, True])
@pytest.mark.parametrize("name", [name for name in NAMES if not name.startswith(NOT_LOCAL)])
def test_a_late_turn_renders_and_encodes_no_more_than_an_early_one(name, with_tools, chat_of, monkeypatch):
    transcript, messages = chat_of(name).transcript(TOOLS * with_tools), [system("Rules"), user("Hi")]
    rendered, encoded, render, encode = [], [], Template._render, Codec.encode
    monkeypatch.setattr(Template, "_render", lambda *a, **k: rendered.append(len(a[1])) or render(*a, **k))
    monkeypatch.setattr(Codec, "encode", lambda self, text: encoded.append(len(text)) or encode(self, text))
    work = []
    for turn in range(10, 40):
        transcript.prompt(messages)
        work.append((sum(rendered), sum(encoded)))
        rendered.clear()
        encoded.clear()
        reply = assistant(f"Reply {turn}", *[FIND] * with_tools, reasoning="Hmm.", turn=turn)
        transcript.force(reply)
        messages += [reply, *(results(reply, f"Seen {turn}") if with_tools else [user(f"Seen {turn}")])]
    assert max(work[20:]) <= max(work[5:15])
    assert max(size for _, size in work[20:]) <= max(size for _, size in work[5:15])


def made_up(head="", each="", foot="", over="messages"):
    """A template with native calls, and these pieces before, in and after its loop."""
    return (
        "{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}"
        f"{head}{{% for m in {over} %}}<|im_start|>{{{{ m.role }}}}\n{each}{{{{ m.content }}}}"
        "{% for call in m.tool_calls %}<tool_call>\n{{ call.function | tojson }}\n</tool_call>{% endfor %}"
        f"<|im_end|>{{% endfor %}}{foot}{{% if add_generation_prompt %}}<|im_start|>assistant\n{{% endif %}}"
    )


def scan(body, over="messages", fields="at=-1"):
    return f"{{% set ns = namespace({fields}) %}}{{% for m in {over} %}}{body}{{% endfor %}}"


def when(test, body="!"):
    return f"{{% if {test} %}}{body}{{% endif %}}"


NOTE = "{% set ns.at = loop.index0 %}"
BACKWARDS = "{% set ns.at = messages | length - 1 - loop.index0 %}"
LAST_USER = scan(when("m.role == 'user'", NOTE))
OLD_MAGIC = when("loop.index0 < ns.at and 'MAGIC' in m.content")
LOCAL = {
    "neighbours": made_up(each="{{ loop.previtem.content if loop.previtem }}{{ loop.nextitem is defined }}"),
    "indexed neighbours": made_up(
        each=when("loop.first or messages[loop.index0 - 1].role == 'tool'")
        + when("not loop.last and m.role == 'tool'", "{{ messages[loop.index].content }}")
    ),
    "tools before the last user message": made_up(LAST_USER, when("loop.index0 == ns.at", "{{ tools }}")),
    "old messages rewritten": made_up(LAST_USER, OLD_MAGIC),
    "a search that breaks": made_up(
        scan(when("m.role == 'user'", BACKWARDS + "{% break %}"), "messages | reverse"), OLD_MAGIC
    ),
    "the first user message": made_up(scan(when("m.role == 'user'", BACKWARDS), "messages[::-1]"), OLD_MAGIC),
    "a foot that reads the last message": made_up(foot=when("messages[-1].role == 'tool'")),
    "a head that takes two messages": made_up(
        "{% set rest = messages[1:] %}"
        + when("rest", "{{ rest[0].content | length }}")
        + "{% if messages[0].role == 'system' %}{% set messages = rest %}{% endif %}",
        when("loop.first"),
    ),
}
FAR = {
    "numbers": made_up(each="{{ loop.index }}"),
    "a count in the head": made_up("{{ messages | length }}"),
    "a count in the foot": made_up(foot=when("messages | length > 15")),
    "a late position": made_up(each=when("loop.index0 == 17")),
    "a position in a variable": made_up("{% set n = 4 * 4 %}", when("loop.index0 > n")),
    "a period": made_up(each=when("loop.index0 % 7 == 6")),
    "parity": made_up(each=when("loop.index0 % 2 and m.role == 'tool'")),
    "a cycle": made_up(each=when("m.role == 'tool'", "{{ loop.cycle('a', 'b', 'c') }}")),
    "a cycler": made_up("{% set c = cycler('a', 'b', 'c') %}", when("m.role == 'tool'", "{{ c.next() }}")),
    "an iterator": made_up(
        "{% set once = 'ab' | map('upper') %}", when("m.role == 'tool'", "{{ once | join }}")
    ),
    "recent messages": made_up(each=when("loop.revindex > 9")),
    "a window": made_up(over="messages[-9:]"),
    "a counter": made_up("{% set ns = namespace(n=0) %}", "{% set ns.n = ns.n + 1 %}" + when("ns.n > 15")),
    "a word once said": made_up(
        "{% set ns = namespace(said=false) %}",
        when("'MAGIC' in m.content", "{% set ns.said = true %}") + when("ns.said and m.role == 'tool'"),
    ),
    "a word said in a macro": made_up(
        "{% set ns = namespace(said=false) %}{% macro hear(text) %}"
        + when("'MAGIC' in text", "{% set ns.said = true %}")
        + "{% endmacro %}",
        "{{ hear(m.content) }}" + when("ns.said and m.role == 'tool'"),
    ),
    "a word that ends the loop": made_up(each=when("'MAGIC' in m.content", "{% break %}")),
    "a word anywhere": made_up(when("'MAGIC' in messages | map(attribute='content') | join")),
    "the last message with a word": made_up(
        scan(when("m.role == 'user' and 'MAGIC' in m.content", NOTE)), when("loop.index0 < ns.at")
    ),
    "the last result": made_up(scan(when("m.role == 'tool'", NOTE)), OLD_MAGIC),
    "the last user message but one": made_up(
        scan(
            when("m.role == 'user'", "{% set ns.at = ns.next %}{% set ns.next = loop.index0 %}"),
            fields="at=0, next=0",
        ),
        OLD_MAGIC,
    ),
    "the same by flags": made_up(
        scan(
            when("m.role == 'user' and ns.one and not ns.two", BACKWARDS + "{% set ns.two = true %}")
            + when("m.role == 'user'", "{% set ns.one = true %}"),
            "messages[::-1]",
            "at=-1, one=false, two=false",
        ),
        OLD_MAGIC,
    ),
    "a distance from the last user message": made_up(LAST_USER, when("loop.index0 + 6 < ns.at")),
    "a head that reads the last message": made_up(when("messages[-1].role == 'tool'")),
    "an index that wraps around": made_up(each=when("messages[loop.index0 - 1].role == 'tool'")),
    "repeats": made_up(
        each="{% for other in messages %}"
        + when("m.role == 'tool' and other.content == m.content")
        + "{% endfor %}"
    ),
    "two loops": made_up("{% for m in messages %}" + when("m.role == 'tool'") + "{% endfor %}"),
    "a filtered loop": made_up(
        each="{{ loop.previtem.content if loop.previtem }}",
        over="messages if 'x' not in m.content and not m.tool_calls",
    ),
}


@pytest.mark.parametrize("name", [*LOCAL, *FAR])
def test_only_a_template_that_looks_nearby_is_rendered_in_excerpts(name, tmp_path):
    chat = Chat.load(write_folder(QWEN, (LOCAL | FAR)[name], tmp_path))
    assert (chat._template.leading_exchanges is not None) == (name in LOCAL)
    for seed in range(12 if name in LOCAL else 1):
        compare(chat, seed, 12)


@pytest.mark.slow
@pytest.mark.parametrize("name", FAR)
def test_each_far_template_would_go_wrong_in_excerpts(name, tmp_path):
    """So the comparison can tell, and none of them is ruled out for nothing."""
    chat = Chat.load(write_folder(QWEN, FAR[name], tmp_path))
    chat._template.leading_exchanges = 0
    with pytest.raises(AssertionError):
        for seed in range(60):
            compare(chat, seed, 16)


@pytest.mark.parametrize("rule", ["lstrip", "rstrip", "single_word", "inside", "before", "after"])
def test_parts_are_encoded_as_the_whole_text_is_whatever_the_markers_rules(rule, folder_of):
    data = json.loads((folder_of("tiny") / "tokenizer.json").read_text())
    for token in data["added_tokens"]:
        token |= {rule: True} if rule in token else {}
    tokenizer = Tokenizer.from_str(json.dumps(data))
    longer = {"inside": "a<|end|>b", "before": "a<|e", "after": "|>b"}
    tokenizer.add_tokens([AddedToken(longer.get(rule, "unused"), normalized=False)])
    codec, rng, known = Codec(tokenizer, ""), random.Random(0), {}
    for _ in range(200):
        text = "".join(
            rng.choices(["<|end|>", "<|user|>", "a", "b", " ", "\n", "Hello"], k=rng.randrange(12))
        )
        ids, known = codec.encode_parts(text, "<|end|>", known, None)
        assert ids == codec.encode(text)


@pytest.mark.parametrize("name", ["qwen3", "tiny"])
def test_threads_that_share_a_chat_get_what_one_would(name, folder_of):
    def episode(chat, seed):
        chat = chat.varied({"unused": seed % 2})
        transcript, messages, seen = chat.transcript(TOOLS), [user(f"Hi {seed}")], []
        for turn in range(12):
            ids, _ = transcript.prompt(messages)
            reply = transcript.reply(transcript.force(assistant("", FIND, REFUND))).to_message(turn)
            seen += [chat.hinted(transcript.ids, "Hint"), chat.pieces(ids), reply]
            messages += [reply, *results(reply, f"{seed}", f"{turn}")]
        return seen

    alone = list(map(functools.partial(episode, Chat.load(folder_of(name))), range(4)))
    shared, filters, interval = Chat.load(folder_of(name)), list(warnings.filters), sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with concurrent.futures.ThreadPoolExecutor(4) as pool:
            assert list(pool.map(functools.partial(episode, shared), range(4))) == alone
    finally:
        sys.setswitchinterval(interval)
    assert warnings.filters == filters
