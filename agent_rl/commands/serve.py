"""Usage: agent-rl serve --model=RUN_OR_NAME [--port=N] [--host=ADDRESS] [--config.KEY=VALUE ...]

Answers OpenAI's chat completions and Responses API, and Anthropic's Messages API, at /v1. If the variable
AGENT_RL_API_KEY is set, clients must send that key; any host but loopback demands one.
The keys rollout.max_tokens (8192), rollout.max_reply_tokens (2048),
rollout.concurrency, rollout.stop, model.dtype, model.thinking, model.tool_syntax and mesh.* apply.
"""

import contextlib
import dataclasses
import os
from collections.abc import Sequence

from absl import flags as absl_flags

from agent_rl import presets
from agent_rl.errors import UsageError

KEY_VARIABLE = "AGENT_RL_API_KEY"
_CONTEXT, _REPLY = 8192, 2048


def define(flags: absl_flags.FlagValues) -> None:
    absl_flags.DEFINE_string(
        "model", None, "A run folder, or a Hugging Face name or folder.", flag_values=flags
    )
    absl_flags.DEFINE_string("step", "best", "A run's checkpoint: best, last or a step.", flag_values=flags)
    absl_flags.DEFINE_string("host", "127.0.0.1", "The address to listen on.", flag_values=flags)
    absl_flags.DEFINE_integer("port", 8000, "The port; 0 takes a free one.", 0, 65535, flag_values=flags)


def run(flags: absl_flags.FlagValues, arguments: Sequence[str]) -> None:
    from agent_rl.serving.server import Server, is_loopback

    if not flags.model:
        raise UsageError("Name a run or a model: agent-rl serve --model=runs/tiny.")
    key = os.environ.get(KEY_VARIABLE, "").strip() or None
    if not key and not is_loopback(flags.host):
        raise UsageError(f"Others can reach --host={flags.host}, so it needs a key. Set {KEY_VARIABLE}.")
    from agent_rl import runtime  # Importing JAX takes seconds.
    from agent_rl.chat import Chat
    from agent_rl.data import storage
    from agent_rl.model import make_mesh, read_architecture
    from agent_rl.rollout.policies import ModelPolicy
    from agent_rl.rollout.sampler import make_engine
    from agent_rl.rollout.service import Service
    from agent_rl.runs import models
    from agent_rl.runs.models import check_fit
    from agent_rl.runs.store import folder

    runtime.start()
    path, described = storage.absolute(flags.model), models.description(flags.model)
    trained = folder.read_config(path) if folder.is_run(path) else presets.resolve({})
    context = min(_CONTEXT, read_architecture(described).context)
    defaults = {
        "method": "grpo",
        "model.name": flags.model,
        "model.thinking": trained.model.thinking,
        "model.tool_syntax": trained.model.tool_syntax,
        "rollout.max_tokens": context,
        "rollout.stop": trained.rollout.stop,
    }
    # The default length of a reply follows the context, which the user may have shortened.
    context = presets.resolve(defaults | {"rollout.max_reply_tokens": 1}, arguments).rollout.max_tokens
    config = presets.resolve(defaults | {"rollout.max_reply_tokens": min(_REPLY, context // 2)}, arguments)
    mesh = make_mesh(**dataclasses.asdict(config.mesh))
    check_fit(flags.model, described, config, mesh)
    chat, service = Chat.load(described, config.model.thinking, config.model.tool_syntax), Service()
    with contextlib.closing(Server(path.name, flags.host, flags.port, key)) as server:
        server.routes[""] = service.submit
        model = models.load_model(flags.model, models.acting_dtype(config, mesh), step=flags.step, mesh=mesh)
        with make_engine(model, chat.stop_ids, config.rollout).using(model.variables) as sampler:
            print(f"Serving {flags.model} at {server.address}/v1", flush=True)
            service.run(ModelPolicy(chat, sampler, config.rollout))
