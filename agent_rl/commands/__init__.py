"""The `agent-rl` program. Each command is a module here, imported only when it is asked for.

A command has a docstring, `define(flags)`, which adds its absl flags, and `run(flags, arguments)`, which
may return an exit status. `arguments` holds the positional arguments and any `--config.*` overrides.
"""

import contextlib
import importlib
import logging
import os
import sys
from collections.abc import Sequence

from absl import flags as absl_flags

from agent_rl.errors import UsageError, unknown
from agent_rl.text import printable

COMMANDS = {
    "train": "Train an agent; the same command resumes",
    "evaluate": "Score a run, a model, an endpoint or an expert on held-out tasks",
    "collect": "Record episodes or decisions for supervised training",
    "preview": "Show the tokens that supervised training would teach",
    "compare": "Run a study's arms and seeds, and tabulate them",
    "export": "Write a Hugging Face folder",
    "serve": "Answer OpenAI and Anthropic chat requests",
    "plan": "Compile for GPUs or a TPU slice without having them, and say whether the run fits",
    "play": "Act in an environment yourself",
    "loops": "Find loops in any agent's logs",
    "report": "Write one self-contained HTML page about runs",
}


def _split_overrides(argv: Sequence[str]) -> tuple[list[str], list[str]]:
    """Takes `--config.key=value` and `--config.key value` out, since absl cannot know those names."""
    rest, overrides, words = [], [], list(argv)
    while words:
        word = words.pop(0)
        if not word.startswith("--config."):
            rest.append(word)
        elif "=" not in word and words and not words[0].startswith("--"):
            overrides.append(f"{word}={words.pop(0)}")
        else:
            overrides.append(word if "=" in word else f"{word}=true")
    return rest, overrides


def _run(name: str, argv: Sequence[str]) -> int:
    if name not in COMMANDS:
        raise unknown("command", name, COMMANDS)
    command = importlib.import_module(f"{__name__}.{name}")
    flags = absl_flags.FlagValues()
    command.define(flags)
    if "--help" in argv or "-h" in argv:
        print(command.__doc__)
        for key in flags:
            default = "" if flags[key].default in (None, False) else f" (default: {flags[key].default})"
            print(f"  --{key}: {flags[key].help}{default}")
        return 0
    rest, overrides = _split_overrides(argv)
    try:
        positional = flags([name, *rest])[1:]
    except absl_flags.UnrecognizedFlagError as error:
        raise unknown("flag", f"--{error.flagname}", (f"--{key}" for key in flags)) from error
    except absl_flags.Error as error:
        raise UsageError(f"{error} See agent-rl {name} --help.") from error
    return command.run(flags, positional + overrides) or 0


class _PrintableRecord(logging.LogRecord):
    """Warnings quote environments, files and requests, whichever handler prints them."""

    def getMessage(self) -> str:
        return printable(super().getMessage())


def _last_line(text: str) -> None:
    try:
        print(printable(text), file=sys.stderr, flush=True)
    except (OSError, ValueError):
        # Nobody reads it. Left open, the stream would fail again at exit, and change the status.
        with contextlib.suppress(OSError):
            sys.stderr.close()


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command and returns its exit status: 2 for bad input, 130 after Ctrl-C."""
    argv = sys.argv[1:] if argv is None else argv
    if not argv or argv[0] in ("--help", "-h", "help"):
        print("Usage: agent-rl COMMAND [--help]\n")
        print("\n".join(f"  {name:<9} {summary}" for name, summary in COMMANDS.items()))
        return 0
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # It would ask for torch.
    make_record = logging.getLogRecordFactory()
    logging.setLogRecordFactory(_PrintableRecord)
    try:
        return _run(argv[0], argv[1:])
    except UsageError as error:
        _last_line(f"Error: {error}")
        return error.status
    except KeyboardInterrupt:
        _last_line("Interrupted.")
        return 130
    finally:
        logging.setLogRecordFactory(make_record)
