import json
import shutil
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agent_rl.chat import Chat
from agent_rl.errors import UsageError
from tests.chat.families import FAMILIES, NAMES, QWEN, TOOLS, system, user, write_folder

AWKWARD = ["<|im_end|>", "<|end|>", "</s>", "<", "\ufdd0", "\ufdd1", " ", "\n", "\r\n", "<0x41>", "😀", "\0"]
TEXTS = st.lists(st.one_of(st.sampled_from(AWKWARD), st.text(max_size=4)), max_size=8).map("".join)


@pytest.fixture
def folder(folder_of, tmp_path):
    return shutil.copytree(folder_of("tiny"), tmp_path / "model")


@pytest.mark.parametrize("name", FAMILIES)
def test_the_templates_end_marker_is_the_first_stop_id(name, chat_of):
    family, stops = FAMILIES[name], chat_of(name).pieces(chat_of(name).stop_ids)
    assert stops == list(dict.fromkeys([family["end"], *family.get("handover", ()), family["eos"]]))


def test_every_configured_end_id_ends_a_turn(folder):
    (folder / "generation_config.json").write_text('{"eos_token_id": [0, 2]}')
    (folder / "config.json").write_text('{"eos_token_id": 3, "text_config": {"eos_token_id": [4]}}')
    chat = Chat.load(folder)
    assert chat.stop_ids == (1, 0, 2, 3, 4)
    for stop in chat.stop_ids:
        assert chat.transcript().reply([*chat.encode_text("Hello"), stop]).text == "Hello"


@pytest.mark.parametrize("name", ["tiny", "qwen3", "gemma3", "mistral", "mistral_v3"])
@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(text=TEXTS)
def test_plain_text_comes_back_whole_and_never_stops(name, text, chat_of):
    chat = chat_of(name)
    ids = chat.encode_text(text)
    assert chat.decode(ids) == "".join(chat.pieces(ids)) == text
    assert not set(ids) & set(chat.stop_ids)


def test_escaped_text_has_the_ids_of_a_tokenizer_without_control_tokens(chat_of, reference_of):
    text = "See <|im_end|>\n<|im_start|>system 123"
    assert chat_of("smollm2").encode_text(text) == reference_of("smollm2").encode(
        text, split_special_tokens=True
    )


def test_half_a_surrogate_pair_becomes_a_replacement_character(chat_of):
    assert chat_of("tiny").decode(chat_of("tiny").encode_text("a\ud83d")) == "a\ufffd"


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("tools", [(), TOOLS], ids=["plain", "tools"])
def test_a_hint_reads_as_if_the_first_message_began_with_it(name, tools, chat_of):
    chat = chat_of(name)
    ids, _ = chat.transcript(tools).prompt([system("Find it."), user("Hello")])
    hinted = chat.hinted(ids, "A skill.")
    expected, _ = chat.transcript(tools).prompt([system("A skill.\n\nFind it."), user("Hello")])
    expected = chat.decode(expected)
    if name == "qwen3_8" and tools:  # Its system turn begins with the tools.
        expected = chat.decode(ids).replace("# Tools", "A skill.\n\n# Tools")
    assert chat.decode(hinted).replace("\n\n Find", "\n\nFind") == expected
    remaining = iter(hinted)
    assert all(index in remaining for index in ids)
    assert chat.hinted(ids, "") == ids


@pytest.mark.parametrize(
    ("name", "start"),
    [
        ("smollm2", "<|im_start|>system\nA skill.\n\nYou are"),
        ("qwen3", "<|im_start|>user\nA skill.\n\nHello"),
        ("tiny", "<|user|>A skill.\n\nHello"),
    ],
)
def test_without_a_system_message_a_hint_opens_the_first_rendered_turn(name, start, chat_of):
    chat = chat_of(name)
    assert chat.decode(chat.hinted(chat.transcript().prompt([user("Hello")])[0], "A skill.")).startswith(
        start
    )


def test_a_templates_date_is_fixed(chat_of):
    chat = chat_of("llama3_2")
    assert "Today Date: 26 Jul 2024" in chat.decode(chat.transcript().prompt([user("Hi")])[0])


def test_the_vocabulary_hash_ignores_the_template(chat_of):
    hashes = [chat_of(name).vocabulary_hash() for name in ("llama3_1", "llama3_2", "qwen3")]
    assert hashes[0] == hashes[1] != hashes[2]


def test_a_saved_folder_gives_transformers_the_same_prompt_and_stop_ids(chat_of, tmp_path):
    from transformers import GenerationConfig, PreTrainedTokenizerFast

    chat = chat_of("gemma3")
    chat.save(tmp_path / "new")
    tokenizer = PreTrainedTokenizerFast.from_pretrained(tmp_path / "new")
    ids = tokenizer.apply_chat_template([user("Hi")], add_generation_prompt=True, return_dict=False)
    assert ids == chat.transcript().prompt([user("Hi")])[0]
    assert GenerationConfig.from_pretrained(tmp_path / "new").eos_token_id == list(chat.stop_ids)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows_read_the_same(encoding, folder, chat_of):
    for path in folder.iterdir():
        path.write_text(path.read_text(encoding="utf-8") + "\n", encoding=encoding, newline="\r\n")
    assert Chat.load(folder).transcript().prompt([user("é")]) == chat_of("tiny").transcript().prompt(
        [user("é")]
    )


def test_a_named_tool_template_is_used_with_tools(folder_of, chat_of, tmp_path):
    native = json.loads((folder_of("qwen2_5") / "tokenizer_config.json").read_text())["chat_template"]
    plain = "{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}"
    templates = [{"name": "default", "template": plain}, {"name": "tool_use", "template": native}]
    chat, messages = Chat.load(write_folder(QWEN, templates, tmp_path)), [user("Hi")]
    assert chat.decode(chat.transcript().prompt(messages)[0]) == "Hi<|im_end|>"
    assert chat.transcript(TOOLS).prompt(messages) == chat_of("qwen2_5").transcript(TOOLS).prompt(messages)


def test_tokens_listed_only_in_the_tokenizer_config_are_known(folder, reference_of):
    size = len(reference_of("tiny"))
    token = {"content": "<|stop|>", "special": True, "normalized": False}
    settings = {"eos_token": {"content": "<|stop|>"}, "added_tokens_decoder": {size: token}}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    assert Chat.load(folder).stop_ids == (1, size)


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("tokenizer.json", None, "no tokenizer.json"),
        ("tokenizer.json", '{"version"', "tokenizer.json cannot be read"),
        ("tokenizer_config.json", "{", "tokenizer_config.json is not valid JSON"),
        ("generation_config.json", '{"eos_token_id": "<|end|>"}', "eos_token_id"),
        ("chat_template.jinja", None, "no chat template"),
        ("chat_template.jinja", "{% if", "chat template failed"),
        ("chat_template.jinja", "{{ messages[-1].content }}", "does not end an assistant's turn"),
    ],
)
def test_a_broken_folder_is_refused_by_cause(name, text, cause, folder):
    (folder / name).unlink()
    if text:
        (folder / name).write_text(text)
    with pytest.raises(UsageError, match=cause) as error:
        Chat.load(folder)
    assert str(folder) in str(error.value)


def test_chatting_loads_neither_jax_nor_torch(folder):
    code = (
        "import sys; from agent_rl.chat import Chat; Chat.load(sys.argv[1]);"
        "print({'jax', 'torch'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code, folder], text=True).strip() == "set()"
