"""What a command leaves behind, in files and on the terminal, when it fails."""

import json
import logging
import os
import resource
import subprocess
import sys

import pytest
from etils import epath

from agent_rl import UsageError, commands
from agent_rl.commands import evaluate, main
from agent_rl.data import datasets


def test_tasks_can_be_cut_again_after_a_full_disk(tmp_path, capsys):
    call = {"role": "assistant", "tool_calls": [{"id": "c", "function": {"name": "f", "arguments": "{}"}}]}
    turn = [call, {"role": "tool", "tool_call_id": "c", "content": "No."}]
    log = tmp_path / "log.jsonl"
    log.write_text(json.dumps({"task_id": "t", "messages": [{"role": "user", "content": "Go."}, *turn * 5]}))
    command = ["loops", str(log), f"--tasks-out={tmp_path / 'tasks.jsonl'}"]
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10, limits[1]))
    try:
        status = main(command)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert status == 2 and "Cannot write" in capsys.readouterr().err and list(tmp_path.iterdir()) == [log]
    assert main(command) == 0 and json.loads((tmp_path / "tasks.jsonl").read_text())


def test_a_collection_that_fills_the_disk_gives_the_space_back(tmp_path):
    def lines():
        yield "{}\n"
        raise OSError(28, "No space left on device")

    with pytest.raises(UsageError, match="No space left"):
        datasets.write_lines(epath.Path(tmp_path / "out.jsonl"), lines())
    assert not list(tmp_path.iterdir())


def test_errors_and_warnings_cannot_drive_the_terminal(monkeypatch, capsys, caplog):
    class Stopped(UsageError):
        status = 3

    def run(name, argv):
        logging.getLogger("agent_rl").warning("Saw %s", "\x1b[2J")
        raise Stopped("\x1b]0;title\x07")

    monkeypatch.setattr(commands, "_run", run)
    assert main(["train"]) == 3
    assert capsys.readouterr().err.endswith("Error: \\x1b]0;title\\x07\n")
    assert caplog.messages == ["Saw \\x1b[2J"]


def test_the_name_of_a_metric_stays_text_in_the_table():
    table = evaluate._table([{"temperature": 0, "tasks": 1, "episodes": 1, "env/\x1b[2J": 1.5}])
    assert "env/\\x1b[2J" in table and "\x1b" not in table


def test_an_error_keeps_its_status_when_nobody_reads_it():
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as closed:
        assert subprocess.run([sys.executable, "-m", "agent_rl", "nothing"], stderr=closed).returncode == 2
