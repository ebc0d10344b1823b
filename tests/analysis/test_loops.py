"""Loop detection, against its definitions written out the slow way."""

import random
import re

import pytest

from agent_rl.analysis.loops import count_loops, find_loops, find_text_loop
from agent_rl.episode import Action, ToolCall
from tests.analysis.made_up import conversation, episode


def calls(names):
    return conversation(*((ToolCall(name), "ok") for name in names))


def raw_calls(*arguments):
    return [
        {"role": "assistant", "tool_calls": [{"function": {"name": "get", "arguments": text}}]}
        for text in arguments
    ]


@pytest.mark.parametrize(
    ("names", "longest_run", "looped", "cycled"),
    [
        ("", 0, False, False),
        ("aaabaaa", 3, False, False),
        ("baaaa", 4, True, False),
        ("aaaaaaaaaaaa", 12, True, False),
        ("abababa", 1, False, False),
        ("abababab", 1, False, True),
        ("aabaabaabaab", 2, False, True),
        ("abcd" * 4, 1, False, False),
    ],
)
def test_four_rounds_make_a_loop_or_a_cycle(names, longest_run, looped, cycled):
    loops = find_loops(calls(names))
    assert (loops.longest_run, loops.looped, loops.cycled) == (longest_run, looped, cycled)


def test_call_loops_and_cycles_agree_with_regular_expressions():
    draw = random.Random(0)
    for _ in range(400):
        units = ("".join(draw.choices("abc", k=draw.randint(1, 3))) for _ in range(3))
        names = "".join(unit * draw.randint(1, 5) for unit in units)
        loops = find_loops(calls(names))
        assert loops.longest_run == max(len(run[0]) for run in re.finditer(r"(.)\1*", names))
        assert loops.cycled == any(len(set(unit)) > 1 for unit in re.findall(r"(?=(.{2,3})\1{3})", names))
        for span in loops.spans:  # Turn i is messages 2i + 1 and 2i + 2.
            unit = names[span.start // 2 : span.fold // 2]
            assert names[span.start // 2 : span.stop // 2] == unit * span.repeats
            assert span.actions == tuple(f"{name}()" for name in unit)


def test_key_order_and_spacing_do_not_matter_but_values_do():
    same = ['{"a":1,"b":{"c":2,"d":3}}', '{ "b": {"d": 3, "c": 2},\n"a": 1 }']
    assert find_loops(raw_calls(*same * 2)).longest_run == 4
    assert find_loops(raw_calls('{"a": "x y"}', '{"a": "xy"}', '{"a": 1}', '{"a": "1"}')).longest_run == 1


def test_identical_malformed_calls_loop():
    assert find_loops(raw_calls(*['{"a": 1', '{"a":1'] * 2)).looped
    assert not find_loops(raw_calls(*['{"a": 1', '{"a": 2'] * 2)).looped


def test_repeats_within_one_reply_count():
    assert find_loops([Action(calls=(ToolCall("get"),) * 5).to_message(0)]).longest_run == 5


def test_a_text_action_repeats_only_if_nothing_changes():
    assert not find_loops(conversation(*(("left", f"column {i}") for i in range(6)))).looped
    assert find_loops(conversation(*[("left", "a wall")] * 4)).looped


def test_same_observation_excuses_polling():
    polling = conversation(*((ToolCall("status"), f"{i}%") for i in range(6)))
    assert find_loops(polling).looped
    assert not find_loops(polling, same_observation=True).looped
    assert find_loops(calls("aaaa"), same_observation=True).looped


def test_text_loops_are_found_in_replies_and_reasoning_but_not_in_observations():
    babble = "I will check it. " * 4
    messages = [*conversation(("fine", babble), (babble, "ok")), Action(reasoning=babble).to_message(2)]
    assert find_loops(messages).text_loops == (3, 5)


def has_text_loop(text):
    for period in range(1, len(text) // 4 + 1):
        echoes = "".join("=" if a == b else " " for a, b in zip(text, text[period:], strict=False))
        if "=" * (max(60, 4 * period) - period) in echoes:
            return True
    return False


def test_text_loops_agree_with_trying_every_period():
    draw, found = random.Random(0), 0
    for _ in range(400):
        alphabet = draw.choice(["ab", "aaaaaaaaab", "abcdefgh "])
        period = draw.choice([1, 7, 14, 15, 16, 29, 30, 31, 60, 61, draw.randint(1, 70)])
        before, unit, after = (
            "".join(draw.choices(alphabet, k=size))
            for size in (draw.randrange(60), period, draw.randrange(9))
        )
        text = before + (unit * 70)[: max(60, 4 * period) + draw.randint(-3, 1)] + after
        loop = find_text_loop(text)
        assert bool(loop) == has_text_loop(text), text
        if loop:
            found += 1
            span = text[loop.start : loop.stop]
            assert span[loop.period :] == span[: -loop.period]
            assert len(span) >= max(60, 4 * loop.period)
    assert 100 < found < 350


def test_counts_keep_the_ten_worst_loops():
    episodes = [episode(f"t{i}", False, looped=i % 2 == 0) for i in range(30)]
    episodes[29].messages = calls("a" * 41)
    counts = count_loops(iter(episodes))
    assert (counts["episodes"], counts["loop_rate"], counts["longest_run"]) == (30, 16 / 30, 41)
    assert [loop["repeats"] for loop in counts["worst"]] == [41] + [6] * 9
    assert counts["worst"][0] == {"task": "t29", "repeats": 41, "action": "a()"}


@pytest.mark.parametrize(
    "command",
    [
        "```\n{}\n```",
        "```mswea_bash_command\n{}\n```",
        "<mswea_bash_command>{}</mswea_bash_command>",
        "<function=bash>\n<parameter=command>{}</parameter>\n</function>",
    ],
)
def test_a_command_in_text_repeats_whatever_the_thought_before_it(command):
    def longest_run(commands, observations, after=""):
        messages = []
        for n, (text, observation) in enumerate(zip(commands, observations, strict=True)):
            reply = f"Attempt {n}.\n\n{command.format(text)}{after.format(n)}\n"
            messages += [{"role": "assistant", "content": reply}, {"role": "user", "content": observation}]
        return find_loops(messages).longest_run

    assert longest_run("aaaab", "xxxxx") == 4
    assert longest_run("aaaa", "wxyz") == longest_run("aaaa", "xxxx", after="\nAnswer: {}") == 1
