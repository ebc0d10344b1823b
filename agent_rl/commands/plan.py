"""Usage: agent-rl plan --config=NAME_OR_FILE --topology=h100:8 [--config.KEY=VALUE ...]

Compiles a run's programs for TPUs or GPUs, without them or the weights, and prints the memory of each chip.
The exit status is 0 if the run fits, and 1 if it does not.
"""

import sys
from collections.abc import Sequence

from absl import flags as absl_flags

from agent_rl import presets
from agent_rl.errors import UsageError


def define(flags: absl_flags.FlagValues) -> None:
    names = ", ".join(presets.preset_files())
    absl_flags.DEFINE_string("config", None, f"A config file, or a preset: {names}.", flag_values=flags)
    absl_flags.DEFINE_string(
        "topology",
        None,
        "GPUs (a100_40gb, a100, h100, h200) as in h100:8, or TPUs (v5e, v5p, v6e) as in v5e:4x4.",
        flag_values=flags,
    )


def run(flags: absl_flags.FlagValues, arguments: Sequence[str]) -> int:
    if not flags.config or not flags.topology:
        raise UsageError(
            "Name a config and a slice: agent-rl plan --config=sokoban_qwen3_4b --topology=v5e:4x4."
        )
    config = presets.resolve(flags.config, arguments)
    from agent_rl.planning import topology  # Importing JAX takes seconds, which a typo need not wait for.

    chips = topology.describe(flags.topology)
    from agent_rl.planning.plan import make_plan
    from agent_rl.planning.plan_text import lines

    plan = make_plan(config, chips, lambda phase: print(f"Compiling: {phase}", file=sys.stderr, flush=True))
    print("\n".join(lines(plan, flags.topology)))
    return 1 if plan.overflowing else 0
