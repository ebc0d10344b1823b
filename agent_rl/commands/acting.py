"""The flags that say who acts, which `evaluate` and `collect` share."""

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING

from absl import flags as absl_flags

from agent_rl import presets
from agent_rl.errors import UsageError

if TYPE_CHECKING:
    from agent_rl.runs.inference import Inference


def define(flags: absl_flags.FlagValues) -> None:
    policies = ["model", "expert", "endpoint"]
    absl_flags.DEFINE_enum("policy", "model", policies, "Who acts.", flag_values=flags)
    absl_flags.DEFINE_string(
        "model",
        None,
        "A run folder, a Hugging Face name or folder, or an endpoint's model.",
        flag_values=flags,
    )
    absl_flags.DEFINE_string(
        "workdir", None, "The same as --model, for a run folder only.", flag_values=flags
    )
    absl_flags.DEFINE_string("step", "best", "A run's checkpoint: best, last or a step.", flag_values=flags)
    absl_flags.DEFINE_string(
        "config", None, "A config file or a preset. By default the run's own config.", flag_values=flags
    )


def player(flags: absl_flags.FlagValues, overrides: Sequence[str]) -> "Inference":
    if not (flags.config or flags.model or flags.workdir or overrides or flags.policy != "model"):
        raise UsageError("Say who acts: --model=RUN_OR_NAME, or --config=NAME_OR_FILE with a --policy.")
    if flags.model and flags.workdir:
        raise UsageError("--model and --workdir both name who acts. Give one.")
    config = presets.resolve(flags.config or {}, overrides) if flags.config else None
    from agent_rl.data import storage
    from agent_rl.methods.decisions.inference import ChooserInference
    from agent_rl.runs.inference import Inference
    from agent_rl.runs.store import folder

    name = flags.model or flags.workdir
    is_run = bool(name) and folder.is_run(storage.absolute(name))
    if name and not is_run and (flags.workdir or flags.policy == "expert"):
        raise UsageError(f"{name} is no run folder. Name the workdir of agent-rl train.")
    config = config or presets.resolve(
        folder.read_config(storage.absolute(name)) if is_run else {}, overrides
    )
    if name and flags.policy == "model":
        config = dataclasses.replace(config, model=dataclasses.replace(config.model, name=name))
    elif name and not is_run:
        config = dataclasses.replace(config, endpoint=dataclasses.replace(config.endpoint, model=name))
    return (ChooserInference if config.decides else Inference)(flags.policy, config, flags.step)
