"""The scripts run against stand-ins for gcloud and Slurm that carry their commands out on this machine."""

import json
import os
import pathlib
import shutil
import subprocess
import sys
import time

import pytest

LAUNCH = pathlib.Path(__file__).parents[2] / "launch"
POD = [LAUNCH / "tpu_pod.sh", "--name=slice", "--zone=us-east5-b"]
AWKWARD = '--config.env.kwargs={"a": "it\'s $HOME; `x` & \\\\ é"}'
TRAIN = ["train", "--config=tiny", "--workdir=gs://bucket/my run", AWKWARD]

# It reports how it was started, and with WAIT set stays until SIGTERM.
PYTHON = f"""#!{sys.executable}
import json, os, signal, sys
signal.signal(signal.SIGTERM, lambda *_: sys.exit("saved"))
variables = {{name: value for name, value in os.environ.items() if name.startswith(("AGENT_RL_", "JAX_"))}}
print(json.dumps([sys.argv[1:], variables]), flush=True)
if "WAIT" in os.environ:
    signal.alarm(120)
    signal.pause()
"""
STAND_INS = {
    "python": PYTHON,
    "gcloud": """#!/bin/bash
printf '%s\\n' "${@:1:4}" "${@:7}" >>~/calls
if [[ $4 == scp ]]; then cp "$5" ~/"${6#*:}"; else cd && bash -c "${6#--command=}"; fi
""",
    "sbatch": """#!/bin/bash
printf '%s\\n' "$@" >>~/calls
cat >~/job.sh
for option; do [[ $option != --ntasks-per-node=* ]] || export SLURM_NTASKS_PER_NODE=${option#*=}; done
SLURM_JOB_ID=1234567 SLURM_JOB_NODELIST='gpu[3-4]' SLURM_JOB_NUM_NODES=2 bash ~/job.sh
""",
    "scontrol": "#!/bin/bash\nprintf 'gpu3\\ngpu4\\n'\n",
    "srun": """#!/bin/bash
tasks=$((2 * ${1#--ntasks-per-node=}))
while [[ $1 == --* ]]; do shift; done
for ((number = 0; number < tasks; number++)); do SLURM_PROCID=$number "$@"; done
""",
}


def executable(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)


@pytest.fixture
def run(tmp_path):
    for name, text in STAND_INS.items():
        executable(tmp_path / "bin" / name, text)
    environment = {"HOME": str(tmp_path), "PATH": f"{tmp_path / 'bin'}:{os.defpath}"}

    def run(*command, status=0):
        ended = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True)
        assert ended.returncode == status, ended.stderr
        return ended.stderr if status else ended.stdout

    return run


def log_lines(home, count):
    deadline = time.monotonic() + 60
    while len(lines := (home / "agent_rl/log").read_text().splitlines()) < count:
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return lines


@pytest.mark.skipif(not shutil.which("shellcheck"), reason="install shellcheck")
def test_the_scripts_and_the_job_pass_shellcheck(run, tmp_path):
    run(LAUNCH / "slurm_gpu.sh", *TRAIN)
    subprocess.run(["shellcheck", *LAUNCH.glob("*.sh"), tmp_path / "job.sh"], check=True)


@pytest.mark.skipif(sys.platform != "linux", reason="the workers' side reads /proc")
def test_a_pod_is_installed_started_watched_and_stopped(run, tmp_path):
    checkout, remote = tmp_path / "checkout", tmp_path / "agent_rl"
    shutil.copytree(LAUNCH, checkout / "launch")
    for name, text in {".gitignore": "secret\n", "secret": "", "my env.py": ""}.items():
        (checkout / name).write_text(text)
    run("git", "init", checkout)
    assert "install first" in run(*POD, *TRAIN, status=1)

    executable(remote / "tools/bin/uv", '#!/bin/bash\necho "$@"')
    assert "./code[tpu,gcs,wandb]" in run(
        checkout / "launch/tpu_pod.sh", *POD[1:], "--extras=wandb", "install"
    )
    assert sorted(os.listdir(remote / "code")) == [".gitignore", "launch", "my env.py"]

    executable(remote / "venv/bin/python", PYTHON)
    (remote / "variables").write_text("WAIT=1\n")
    (remote / "log").touch()
    run(*POD, "--cache=gs://bucket/my cache", *TRAIN)
    variables = {"AGENT_RL_COORDINATOR": "auto", "JAX_COMPILATION_CACHE_DIR": "gs://bucket/my cache"}
    started = json.loads(log_lines(tmp_path, 1)[0])
    assert started == [["-u", "-m", "agent_rl", *TRAIN], variables]
    assert "still running" in run(*POD, *TRAIN, status=1)
    run(*POD, "stop")
    log_lines(tmp_path, 2)
    assert run(*POD, "logs").endswith(": saved\n")


def test_the_pods_dry_run_prints_what_it_would_do(run, tmp_path):
    printed = run(*POD, "--project=mine", "--dry-run", *TRAIN)
    assert run(*POD, "--dry-run", "install").count("gcloud compute tpus tpu-vm") == 2
    assert not (tmp_path / "calls").exists()
    executable(tmp_path / "agent_rl/venv/bin/python", PYTHON)
    (tmp_path / "agent_rl/code").mkdir()
    (tmp_path / "agent_rl/log").touch()
    run("bash", "-c", printed)
    assert json.loads(log_lines(tmp_path, 1)[0])[0][3:] == TRAIN
    expected = "compute tpus tpu-vm ssh --worker=all --zone=us-east5-b --project=mine"
    assert (tmp_path / "calls").read_text().split() == expected.split()


def test_slurm_starts_one_numbered_host_on_each_node_as_its_dry_run_says(run, tmp_path):
    options = ["--nodes=2", "--partition=big gpu", *TRAIN]
    printed = run(LAUNCH / "slurm_gpu.sh", "--dry-run", *options)
    assert not (tmp_path / "calls").exists()
    output = run(LAUNCH / "slurm_gpu.sh", *options)
    calls = (tmp_path / "calls").read_text().splitlines()
    assert calls[-3:] == ["--nodes=2", "--partition=big gpu", "--ntasks-per-node=1"]
    job = {"AGENT_RL_COORDINATOR": "gpu3:24567", "AGENT_RL_HOST_COUNT": "2"}
    assert [json.loads(line) for line in output.splitlines()] == [
        [["-u", "-m", "agent_rl", *TRAIN], job | {"AGENT_RL_HOST_INDEX": index}] for index in "01"
    ]
    assert run("bash", "-c", printed) == output
    assert (tmp_path / "calls").read_text().splitlines() == 2 * calls


def test_slurm_starts_a_host_for_each_gpu_if_asked(run):
    output = run(LAUNCH / "slurm_gpu.sh", "--nodes=2", "--gpus-per-node=2", "--ntasks-per-node=2", *TRAIN)
    started = [json.loads(line)[1] for line in output.splitlines()]
    assert [(one["AGENT_RL_HOST_INDEX"], one["AGENT_RL_HOST_COUNT"]) for one in started] == [
        (index, "4") for index in "0123"
    ]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ([POD[0], "logs"], "--name=TPU"),
        ([*POD, "trian"], "Unknown action"),
        ([*POD, "--config=tiny", "train"], "after the action"),
        ([*POD, "stop", "--dry-run"], "options go before it"),
        ([*POD, "train", "--config=tiny", "--workdir=runs/a"], "all workers share"),
        ([*POD, "--extras=a b", "install"], "commas"),
        ([LAUNCH / "slurm_gpu.sh", "--nodes", "2", "train"], "--name=value"),
        ([LAUNCH / "slurm_gpu.sh", "--ntasks=16", "train"], "--ntasks-per-node"),
        ([LAUNCH / "slurm_gpu.sh", "--ntasks-per-node=all", "train"], "a number of processes"),
        ([LAUNCH / "slurm_gpu.sh", "--python=/absent", "train"], "There is no /absent"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_started(run, tmp_path, command, message):
    assert message in run(*command, status=2)
    assert not (tmp_path / "calls").exists()


@pytest.mark.parametrize("name", ["train", "evaluate"])
def test_the_python_launchers_run_their_own_checkout_from_any_folder(run, tmp_path, name):
    assert f"Usage: agent-rl {name}" in run(sys.executable, LAUNCH / f"{name}.py", "--help")
    shutil.copytree(LAUNCH, tmp_path / "other/launch")
    (tmp_path / "other/agent_rl").mkdir()
    (tmp_path / "other/agent_rl/__init__.py").touch()
    (tmp_path / "other/agent_rl/commands.py").write_text("main = print")
    assert run(sys.executable, f"other/launch/{name}.py", "--a") == f"['{name}', '--a']\n"
