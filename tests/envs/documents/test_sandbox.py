"""Each limit of the sandbox, shown on files and listeners that the test makes."""

import os
import pathlib
import socket
import sys

import pytest

from agent_rl.envs.documents import Documents, sandbox, workspace
from agent_rl.errors import UsageError


@pytest.fixture
def folder():
    folder = workspace.Workspace()
    yield folder
    folder.close()


@pytest.fixture
def run(bubblewrap, folder):
    def run(code, seconds=60, confined=True):
        folder.write("script.py", code.encode())
        return sandbox.run(folder, "script.py", seconds, confined)

    return run


def test_a_script_has_its_folder_and_the_installed_libraries(run, folder):
    code = "import lxml.etree, pypdfium2; open('out.txt', 'w').write('é'); print('hello')"
    assert run(code) == "hello\nExit code 0"
    assert folder.read("out.txt") == "é".encode()


def test_a_failure_shows_the_traceback(run):
    result = run("x = 1\nprint(y)")
    assert 'script.py", line 2' in result
    assert result.endswith("NameError: name 'y' is not defined\nExit code 1")


def test_no_network(run):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        code = f"import socket; socket.create_connection({listener.getsockname()}, 5)"
        assert "ConnectionRefusedError" in run(code)
        with pytest.raises(BlockingIOError):
            listener.accept()
        assert run(code, confined=False) == "Exit code 0"
        listener.accept()[0].close()


@pytest.mark.parametrize("confined", [True, False])
def test_no_inherited_environment(run, monkeypatch, confined):
    monkeypatch.setenv("MADE_UP_TOKEN", "swordfish")
    result = run("import os; print(dict(os.environ))", confined=confined)
    assert "HOME" in result
    assert "swordfish" not in result


def test_outside_files_can_be_neither_read_nor_written(run, tmp_path):
    path = tmp_path / "answer.xml"
    path.write_text("swordfish")
    assert "swordfish" in run(f"print(open({str(path)!r}).read())", confined=False)
    for mode in "rw":
        assert "FileNotFoundError" in run(f"open({str(path)!r}, {mode!r})")
    assert "FileNotFoundError" in run(f"import os; os.symlink({str(path)!r}, 'link'); open('link')")
    assert path.read_text() == "swordfish"


def test_only_the_folder_is_writable(run):
    code = "import os, sys; print([p for p in ['.', '..', *sys.path[1:]] if os.access(p, os.W_OK)])"
    assert run(code) == "['.']\nExit code 0"


def test_the_generator_of_the_truth_is_hidden(run, monkeypatch):
    package = pathlib.Path(sandbox.__file__).resolve().parent
    shown = [*sandbox._shown_paths(), str(package.parent)]  # As if it were in site-packages.
    monkeypatch.setattr(sandbox, "_shown_paths", lambda: shown)
    assert run(f"import os; print(os.listdir({str(package)!r}))") == "[]\nExit code 0"


def test_answers_that_a_script_could_read_are_refused(bubblewrap, monkeypatch, tmp_path, write_pair):
    write_pair(tmp_path / "lib/a")
    env = Documents()
    task = env.read_tasks(tmp_path)[0]
    monkeypatch.setattr(sys, "prefix", str(tmp_path))
    for load in (lambda: env.read_tasks(tmp_path), lambda: env.reset(task)):
        with pytest.raises(UsageError, match="could read the answer"):
            load()


@pytest.mark.parametrize("confined", [True, False])
def test_time(run, confined):
    assert run("import time; time.sleep(30)", 0.3, confined) == "Killed: timed out after 0.3 s"


def test_a_killed_script_is_gone_when_the_call_returns(run, folder):
    os.mkfifo(folder.root / "pipe")
    pipe = os.open(folder.root / "pipe", os.O_RDONLY | os.O_NONBLOCK)
    assert "Killed" in run("import time; f = open('pipe', 'w'); print('x' * 2**21); time.sleep(30)")
    assert os.read(pipe, 1) == b""  # This raises while a writer lives.
    os.close(pipe)


def test_memory(run):
    assert "MemoryError" in run(f"bytes({sandbox.MAX_MEMORY_BYTES})")
    raised = run("import resource; resource.setrlimit(resource.RLIMIT_AS, (-1, -1))")
    assert "not allowed to raise" in raised


@pytest.mark.parametrize(
    ("code", "error"),
    [
        ("import os; os.fork()", "PermissionError"),
        ("import subprocess, sys; subprocess.run([sys.executable, '-V'])", "PermissionError"),
        ("import threading; threading.Thread().start()", "can't start new thread"),
    ],
)
def test_processes(run, code, error):
    assert error in run(code)


def test_file_size(run, folder):
    assert "File too large" in run(f"open('big', 'wb').write(bytes({2 * workspace.MAX_FILE_BYTES}))")
    assert (folder.root / "big").stat().st_size == workspace.MAX_FILE_BYTES


@pytest.mark.parametrize(("files", "size"), [(workspace.MAX_FILES, 0), (30, workspace.MAX_FILE_BYTES)])
def test_folder_size(run, folder, files, size):
    assert "disk quota exceeded" in run(f"for n in range({files}): open(str(n), 'w').truncate({size})")
    with pytest.raises(OSError, match="quota"):
        folder.write("another", b"")


def test_output(run):
    result = run("print('first', 'x' * 50_000, 'last')")
    assert len(result) < sandbox.SHOWN_OUTPUT_BYTES + 100
    assert result.startswith("first") and "bytes left out" in result and result.endswith("last\nExit code 0")
    assert run("while True: print('x' * 1000)").endswith("Killed: more than 1 MB of output")


def test_without_a_sandbox_it_refuses_unless_told(monkeypatch, tmp_path, start, call):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(UsageError, match='apt install bubblewrap.*sandbox="none"'):
        Documents()
    assert Documents(level="easy").tasks("test")
    env = start(sandbox="none")
    call(env, "write_file", path="a.py", content="print(6 * 7)")
    assert call(env, "run_script", path="a.py") == "42\nExit code 0"


def test_a_sandbox_that_cannot_start_is_refused_with_its_message(monkeypatch, tmp_path):
    (tmp_path / "bwrap").write_text("#!/bin/sh\necho 'bwrap: no user namespaces' >&2; exit 1")
    (tmp_path / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    sandbox._try_once.cache_clear()
    with pytest.raises(UsageError, match="no user namespaces"):
        Documents()
