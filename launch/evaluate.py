"""`agent-rl evaluate` from a checkout that is not installed: `python launch/evaluate.py --help`."""

import pathlib
import sys

if __name__ == "__main__":
    sys.path[0] = str(pathlib.Path(__file__).resolve().parents[1])
    from agent_rl.commands import main

    sys.exit(main(["evaluate", *sys.argv[1:]]))
