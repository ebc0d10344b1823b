"""Usage: agent-rl train --config=NAME_OR_FILE --workdir=DIR [--config.KEY=VALUE ...]

Trains an agent. The same command resumes, and a higher --config.steps continues a finished run.
"""

from collections.abc import Sequence

from absl import flags as absl_flags

from agent_rl import presets
from agent_rl.errors import UsageError


def define(flags: absl_flags.FlagValues) -> None:
    names = ", ".join(presets.preset_files())
    absl_flags.DEFINE_string("config", None, f"A config file, or a preset: {names}.", flag_values=flags)
    absl_flags.DEFINE_string("workdir", None, "The run folder.", flag_values=flags)


def run(flags: absl_flags.FlagValues, arguments: Sequence[str]) -> None:
    if not flags.config or not flags.workdir:
        raise UsageError("Name a config and a run folder: agent-rl train --config=tiny --workdir=runs/tiny.")
    config = presets.resolve(flags.config, arguments)
    from agent_rl.training.run import train  # Importing JAX takes seconds, which a typo need not wait for.

    train(config, flags.workdir)
