import copy

import pytest

from agent_rl.chat import Chat, train_tokenizer
from agent_rl.chat.codec import Codec

OPENING = [{"role": "user", "content": "Look."}]


@pytest.mark.parametrize("words", [10, 90, 1000, 200_000])
def test_an_observation_is_tokenised_only_until_it_cannot_fit(words, tmp_path, monkeypatch):
    train_tokenizer(["Look. word word"], 400, tmp_path)
    transcript = Chat.load(tmp_path).transcript()
    transcript.prompt(OPENING)
    transcript.force(reply := {"role": "assistant", "content": "Look."})
    messages = [*OPENING, reply, {"role": "user", "content": "word " * words}]
    whole = copy.copy(transcript).prompt(messages)[0]
    sizes, encode = [], Codec.encode
    monkeypatch.setattr(Codec, "encode", lambda self, text: sizes.append(len(text)) or encode(self, text))
    ids, _ = transcript.prompt(messages, limit=200)
    assert ids == whole if len(whole) <= 200 else len(ids) > 200
    assert sum(sizes) < 20_000
