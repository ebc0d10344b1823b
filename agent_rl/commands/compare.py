"""Usage: agent-rl compare --config=STUDY --workdir=DIR [--seeds=0,1] [--config.KEY=VALUE ...]

Trains each arm of a study with each seed, in DIR/ARM/seed_N, and prints the means and the paired differences
from the baseline arm. Overrides change the base of all arms. The same command resumes.
"""

from collections.abc import Sequence

from absl import flags as absl_flags

from agent_rl.errors import UsageError
from agent_rl.runs import studies


def define(flags: absl_flags.FlagValues) -> None:
    names = ", ".join(studies.study_files())
    absl_flags.DEFINE_string("config", None, f"A study file, or one of: {names}.", flag_values=flags)
    absl_flags.DEFINE_string("workdir", None, "The folder for all its runs.", flag_values=flags)
    meaning = "In place of the study's seeds. Processes with different seeds can share a folder."
    absl_flags.DEFINE_list("seeds", None, meaning, flag_values=flags)


def run(flags: absl_flags.FlagValues, arguments: Sequence[str]) -> None:
    if not flags.config or not flags.workdir:
        raise UsageError("Name a study and a folder: agent-rl compare --config=quickstart --workdir=study.")
    seeds = flags.seeds and [int(seed) if seed.isdecimal() else seed for seed in flags.seeds]
    study = studies.resolve(flags.config, flags.workdir, arguments, seeds)
    from agent_rl.runs.study import run_study  # Importing JAX takes seconds.

    run_study(study, flags.workdir)
