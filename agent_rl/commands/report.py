"""Usage: agent-rl report DIR... [--out=FILE] [--baseline=ARM]

Writes one HTML page that works offline. Each DIR is a run's workdir, finished or not, or a folder of runs
such as a study. Runs that differ only in their seed form an arm.
"""

from collections.abc import Sequence

from absl import flags as absl_flags
from etils import epath

from agent_rl.analysis.report import write_report
from agent_rl.errors import UsageError


def define(flags: absl_flags.FlagValues) -> None:
    absl_flags.DEFINE_string(
        "out",
        None,
        "The file to write. By default report.html in DIR, or here if there are several.",
        flag_values=flags,
    )
    absl_flags.DEFINE_string(
        "baseline",
        None,
        "The arm that the others are compared with. By default the first.",
        flag_values=flags,
    )


def run(flags: absl_flags.FlagValues, arguments: Sequence[str]) -> None:
    if not arguments:
        raise UsageError("Name one or more run folders: agent-rl report DIR... [--out=FILE].")
    out = epath.Path(flags.out or (arguments[0] if len(arguments) == 1 else ".")).expanduser()
    if not flags.out or out.is_dir():
        out = out / "report.html"
    write_report(arguments, out, flags.baseline)
    print(f"Wrote {out}")
