"""`agent-rl train` from a checkout that is not installed: `python launch/train.py --help`."""

import pathlib
import sys

if __name__ == "__main__":
    sys.path[0] = str(pathlib.Path(__file__).resolve().parents[1])
    from agent_rl.commands import main

    sys.exit(main(["train", *sys.argv[1:]]))
