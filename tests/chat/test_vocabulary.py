import json
import random

import pytest

from agent_rl.chat import Chat, train_tokenizer
from agent_rl.errors import UsageError
from tests.chat.families import CORPUS, user


def words(alphabet, count):
    rng = random.Random(0)
    return [" ".join("".join(rng.choices(alphabet, k=5)) for _ in range(8)) for _ in range(count)]


@pytest.mark.parametrize(
    "texts", [CORPUS, ["a"], words("abcdef", 200), words([*map(chr, range(20000, 21000))], 200)]
)
@pytest.mark.parametrize("limit", [300, 512])
def test_the_size_is_an_upper_bound_and_nothing_is_lost(texts, limit, tmp_path):
    size = train_tokenizer(texts, limit, tmp_path)
    assert (
        size == len(json.loads((tmp_path / "tokenizer.json").read_text("utf-8"))["model"]["vocab"]) <= limit
    )
    chat, text = Chat.load(tmp_path), texts[0] + " ▁ unseen\t\n\n  Ω😀"
    assert chat.decode(chat.encode_text(text)) == text


def test_training_is_silent_and_ignores_the_order_of_the_texts(tmp_path, capfd):
    texts = words("abcdef", 100)
    train_tokenizer(texts, 400, tmp_path / "a")
    train_tokenizer(reversed(texts), 400, tmp_path / "b")
    assert (tmp_path / "a/tokenizer.json").read_bytes() == (tmp_path / "b/tokenizer.json").read_bytes()
    assert capfd.readouterr() == ("", "")


def test_words_merge_while_cells_and_digits_stay_one_token_each(tmp_path):
    boards = ["# # # #\n# _ P #\n# # # #\norder 123 order 123"] * 500 + ["# √ X #"]
    train_tokenizer(boards + words("abcdef", 200), 330, tmp_path)
    chat = Chat.load(tmp_path)
    expected = ["#", " #", " √", " X", " _", "\n", "#", " order", " ", "1", "2", "3"]
    assert chat.pieces(chat.encode_text("".join(expected))) == expected
    assert len(chat.encode_text("".join(expected))) == len(expected)


def test_transformers_reads_the_folder_to_the_same_ids(folder_of, chat_of):
    from transformers import AutoTokenizer

    tokenizer, messages = AutoTokenizer.from_pretrained(folder_of("tiny")), [user(" Hello  there , é 12\n")]
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    assert ids == chat_of("tiny").transcript().prompt(messages)[0]
    assert tokenizer.decode(ids) == "<|user|> Hello  there , é 12\n<|end|><|assistant|>"


@pytest.mark.parametrize(
    ("texts", "size", "cause"), [(CORPUS, 256, "300 or more"), (["", "\n"], 400, "no text")]
)
def test_an_impossible_vocabulary_is_refused(texts, size, cause, tmp_path):
    with pytest.raises(UsageError, match=cause):
        train_tokenizer(texts, size, tmp_path)
