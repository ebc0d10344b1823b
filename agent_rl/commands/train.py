"""Usage: agent-rl train --config=NAME_OR_FILE --workdir=DIR [--check] [--config.KEY=VALUE ...]

Trains an agent. The same command resumes, and a higher --config.steps continues a finished run.
With --check it only tries the config on this hardware, and the exit status is 1 if anything fails.
"""

from collections.abc import Sequence
from typing import Any

from absl import flags as absl_flags

from agent_rl import presets
from agent_rl.errors import UsageError

_VERDICTS = {True: "PASS", False: "FAIL", None: "SKIP"}


def define(flags: absl_flags.FlagValues) -> None:
    names = ", ".join(presets.preset_files())
    absl_flags.DEFINE_string("config", None, f"A config file, or a preset: {names}.", flag_values=flags)
    absl_flags.DEFINE_string("workdir", None, "The run folder.", flag_values=flags)
    absl_flags.DEFINE_bool(
        "check",
        False,
        "Take one step, test it, and keep nothing. One host needs no workdir.",
        flag_values=flags,
    )


def run(flags: absl_flags.FlagValues, arguments: Sequence[str]) -> int:
    if not flags.config or not (flags.workdir or flags.check):
        raise UsageError("Name a config and a run folder: agent-rl train --config=tiny --workdir=runs/tiny.")
    config = presets.resolve(flags.config, arguments)
    # Importing JAX takes seconds, which a typo need not wait for.
    if flags.check:
        from agent_rl.training.check import check

        return 0 if check(config, flags.workdir or None, _print) else 1
    from agent_rl.training.run import train

    train(config, flags.workdir)
    return 0


def _print(verdict: Any) -> None:
    print(
        f"{_VERDICTS[verdict.passed]}  {verdict.name}: {verdict.detail} ({verdict.seconds:.0f} s)", flush=True
    )
