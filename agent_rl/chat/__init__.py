"""Messages to token ids and back. The only part that knows chat templates and tool syntax."""

from agent_rl.chat.chat import Chat
from agent_rl.chat.compact import compact_texts
from agent_rl.chat.transcript import Transcript
from agent_rl.chat.vocabulary import train_tokenizer

__all__ = ["Chat", "Transcript", "compact_texts", "train_tokenizer"]
