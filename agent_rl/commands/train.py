"""Usage: agent-rl train --config=NAME_OR_FILE --workdir=DIR [--check] [--config.KEY=VALUE ...]
       agent-rl train --workdir=DIR [--fork=RUN [--step=STEP]] [--config.KEY=VALUE ...]

Trains an agent. The same command resumes, and a higher --config.steps continues a finished run.
Without --config it resumes with the stored config, in which rates, caps and the like may change.
With --check it only tries the config on this hardware, and the exit status is 1 if anything fails.
"""

from collections.abc import Sequence
from typing import Any

from absl import flags as absl_flags

from agent_rl import presets
from agent_rl.config import Config
from agent_rl.errors import UsageError

_VERDICTS = {True: "PASS", False: "FAIL", None: "SKIP"}


def define(flags: absl_flags.FlagValues) -> None:
    names = ", ".join(presets.preset_files())
    absl_flags.DEFINE_string("config", None, f"A config file, or a preset: {names}.", flag_values=flags)
    absl_flags.DEFINE_string("workdir", None, "The run folder.", flag_values=flags)
    absl_flags.DEFINE_string("fork", None, "Begin at a checkpoint of this run.", flag_values=flags)
    absl_flags.DEFINE_string(
        "step", None, "Which: best (the default), last, warm_start or a number.", flag_values=flags
    )
    absl_flags.DEFINE_bool(
        "check",
        False,
        "Take one step, test it, and keep nothing. One host needs no workdir.",
        flag_values=flags,
    )


def run(flags: absl_flags.FlagValues, arguments: Sequence[str]) -> int:
    if not (flags.config if flags.check else flags.workdir):
        raise UsageError("Name a config and a run folder: agent-rl train --config=tiny --workdir=runs/tiny.")
    if flags.fork is not None and (flags.config or not flags.fork):
        raise UsageError("--fork takes a run folder, and that run's config. Leave out --config and --check.")
    if flags.step is not None and not flags.fork:
        raise UsageError("--step chooses the checkpoint of a fork. Name the run with --fork.")
    config = presets.resolve(flags.config, arguments) if flags.config else _stored(flags, arguments)
    # Importing JAX takes seconds, which a typo need not wait for.
    if flags.check:
        from agent_rl.runs.check import check

        return 0 if check(config, flags.workdir or None, _print) else 1
    from agent_rl.runs import training as training

    given = [argument.removeprefix("--config.").partition("=")[0] for argument in arguments]
    training.run(config, flags.workdir, given=given)
    return 0


def _stored(flags: absl_flags.FlagValues, arguments: Sequence[str]) -> Config:
    from agent_rl import hosts, runtime
    from agent_rl.runs import resuming

    if not flags.fork:
        return resuming.stored_config(flags.workdir, arguments)
    runtime.start()
    with hosts.together():
        return resuming.fork(flags.fork, flags.step or "best", flags.workdir, arguments)


def _print(verdict: Any) -> None:
    print(
        f"{_VERDICTS[verdict.passed]}  {verdict.name}: {verdict.detail} ({verdict.seconds:.0f} s)", flush=True
    )
