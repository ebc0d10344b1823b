import contextlib

import agent_rl
from agent_rl.chat import Chat
from agent_rl.runs.contract import load_method
from agent_rl.runs.display import Display
from agent_rl.runs.setup import describe
from agent_rl.runs.tasks import open_environments


def sft_batches(config, steps, chat=None):
    """The chat, and the batches of the first steps, with no model loaded."""
    with contextlib.ExitStack() as stack:
        method = load_method(config)
        run = agent_rl.Run(method, stack.enter_context(open_environments(config)), Display(), stack)
        run.start(method)
        run.chat = chat or Chat.load(describe(method, stack))
        return run.chat, [method.label(method.collect(step), step) for step in range(1, steps + 1)]
