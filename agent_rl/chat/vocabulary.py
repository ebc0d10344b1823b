"""Trains a small SentencePiece vocabulary on an environment's text, for models that start from scratch."""

import collections
import io
import json
import re
from collections.abc import Iterable, Sequence

import sentencepiece
from etils import epath
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from agent_rl.errors import UsageError

_END = "<|end|>"
_CONTROLS = ["<|pad|>", _END, "<|system|>", "<|user|>", "<|assistant|>"]
_BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
_TEMPLATE = (
    "{% for message in messages %}<|{{ message.role }}|>{{ message.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
MIN_VOCAB_SIZE = 300


def train_tokenizer(
    texts: Iterable[str], vocab_size: int, folder: epath.PathLike, words: Sequence[str] = ()
) -> int:
    """Writes a Hugging Face tokenizer of at most `vocab_size` tokens, and returns how many it has.

    Each of `words` is one token, wherever it stands.
    """
    if vocab_size < MIN_VOCAB_SIZE:
        raise UsageError(
            f"A vocabulary of {vocab_size} is too small: bytes take 256. Use {MIN_VOCAB_SIZE} or more."
        )
    pieces = _learn_pieces(texts, vocab_size - len(_CONTROLS) - len(_BYTES) - len(words))
    vocabulary = {token: index for index, token in enumerate(_CONTROLS + _BYTES + pieces)}
    # SentencePiece joins any two neighbours that make a piece, and the best-ranked piece first.
    merges = [
        (piece[:cut], piece[cut:])
        for piece in pieces
        for cut in range(1, len(piece))
        if piece[:cut] in vocabulary and piece[cut:] in vocabulary
    ]
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_next")
    tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    tokenizer.add_special_tokens(_CONTROLS)
    tokenizer.add_tokens(list(words))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "pad_token": _CONTROLS[0],
        "eos_token": _END,
        "clean_up_tokenization_spaces": False,
    }
    files = {
        "tokenizer.json": tokenizer.to_str(),
        "tokenizer_config.json": json.dumps(settings, indent=2),
        "chat_template.jinja": _TEMPLATE,
        "generation_config.json": json.dumps({"pad_token_id": 0, "eos_token_id": vocabulary[_END]}),
    }
    folder = epath.Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        (folder / name).write_bytes(text.encode())
    return tokenizer.get_vocab_size()


def _learn_pieces(texts: Iterable[str], room: int) -> list[str]:
    """At most `room` pieces, best first. They hold real spaces, so a "▁" in a text stays itself."""
    words: collections.Counter[str] = collections.Counter()
    for text in texts:
        words.update(re.findall(r" ?[^\s\x00-\x1f▁▅\ud800-\udfff\ufffd]{1,200}", text))
    if not words:
        raise UsageError("There is no text to train a vocabulary on. Give the environment some tasks.")
    characters: collections.Counter[str] = collections.Counter()
    for word, count in words.items():
        for character in word:
            characters[character] += count
    # Rare characters are left to the bytes if they would crowd out the merges.
    alphabet = {" ", *sorted(characters, key=lambda c: (-characters[c], c))[: room // 2 - 1]}
    # However rare a board's cell is, it is one token with its space. Digits always stand alone.
    cells = [f" {c}" for c in sorted(alphabet) if f" {c}" in words and not c.isdigit()]
    rows = [
        f"{part}\t{count}"
        for word, count in sorted(words.items())
        for part in "".join(c if c in alphabet else "\n" for c in word).split("\n")
        if part
    ]
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(rows),
        input_format="tsv",
        model_writer=model,
        model_type="bpe",
        vocab_size=room + 1 - len(cells),  # Its unknown token is dropped below.
        hard_vocab_limit=False,
        character_coverage=1.0,
        split_digits=True,
        normalization_rule_name="identity",
        add_dummy_prefix=False,
        remove_extra_whitespaces=False,
        bos_id=-1,
        eos_id=-1,
        num_threads=1,
        minloglevel=2,
    )
    learned = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    pieces = [learned.id_to_piece(index).replace("▁", " ") for index in range(1, len(learned))]
    return list(dict.fromkeys(pieces + cells))
