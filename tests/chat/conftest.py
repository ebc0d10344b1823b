import functools

import pytest

from agent_rl.chat import Chat
from tests.chat.families import make_folder


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    return functools.cache(lambda name: make_folder(name, tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="session")
def chat_of(folder_of):
    return functools.cache(lambda name, thinking=None: Chat.load(folder_of(name), thinking))


@pytest.fixture(scope="session")
def reference_of(folder_of):
    """Transformers' own tokenizer for the same folder."""
    from transformers import PreTrainedTokenizerFast

    return functools.cache(lambda name: PreTrainedTokenizerFast.from_pretrained(folder_of(name)))
