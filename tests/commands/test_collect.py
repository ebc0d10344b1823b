import os
import subprocess
import sys
import textwrap

import pytest

from agent_rl import Action
from agent_rl.commands import main
from agent_rl.data.logs.reader import read_episodes
from tests import small
from tests.envs.test_tasks import OFFLINE
from tests.fake_endpoint import FakeEndpoint, completion


class Uneven(small.Letters):
    """Its expert fails the odd tasks."""

    def reset(self, task):
        self.odd = int(task.id[-1]) % 2
        return super().reset(task)

    def expert(self):
        return Action("a123" if self.odd else "hello")


def collect(out, *flags, **changes):
    return main(["collect", f"--out={out}", *small.flags(**changes), *flags])


def played(out):
    return [(episode.task.id[-1], episode.sibling) for episode in read_episodes(out, pytest.fail)]


def test_the_filter_on_outcome(tmp_path, capsys):
    out, flags = tmp_path / "out.jsonl", ["--policy=expert", f"--config.env.name={__name__}:Uneven"]
    assert collect(out, *flags, "--keep=0.9") == 2
    assert "None of the 6" in capsys.readouterr().err and not out.exists()
    for keep, tasks in (("success", "024"), ("all", "012345"), ("0.2", "012345"), ("0.21", "024")):
        assert collect(out, *flags, f"--keep={keep}") == 0
        assert played(out) == [(task, 0) for task in tasks]
    assert "Played" not in capsys.readouterr().out
    assert played(tmp_path) == played(out)  # The stored parts do not count as logs.


def test_it_resumes_and_pays_for_no_episode_twice(tmp_path, capsys):
    pytest.importorskip("openai", reason="install the endpoint extra")
    out, broken = tmp_path / "out.jsonl", {"train 1", "train 4", "train 5"}

    def run(*flags):
        server.requests.clear()
        changes = {"endpoint__url": server.url, "endpoint__retries": 0, "rollout__concurrency": 2}
        status = collect(out, "--policy=endpoint", "--model=big", *flags, **changes)
        return status, {request["messages"][0]["content"][-1] for request in server.requests[1:]}

    def answer(request):
        return (500, "down") if request["messages"][0]["content"] in broken else completion("hello")

    with FakeEndpoint(answer) as server:
        assert run() == (2, {*"012345"})
        assert played(out) == [("0", 0), ("2", 0), ("3", 0)]
        assert "3 failed or are still to play" in capsys.readouterr().out
        broken.clear()
        assert run() == (0, {*"145"})
        assert sorted(played(out)) == [(task, 0) for task in "012345"]
        assert run("--max-tasks=2", "--samples=2") == (0, {*"01"})
        assert len({request["seed"] for request in server.requests[1:]}) == 4
        assert sorted(played(out)) == [("0", 0), ("0", 1), ("1", 0), ("1", 1)]
        assert run("--temperature=0.2", "--model=other") == (2, set())
    assert "--temperature was 0.7 and is now 0.2" in capsys.readouterr().err


def test_a_model_collects_the_same_when_interrupted(small_run, tmp_path):
    flags = [f"--model={small_run}", "--keep=all", "--samples=2", "--config.rollout.concurrency=8"]
    assert main(["collect", f"--out={tmp_path / 'whole.jsonl'}", *flags]) == 0
    for more in (["--max-tasks=4"], []):
        assert main(["collect", f"--out={tmp_path / 'parts.jsonl'}", *flags, *more]) == 0
    assert (tmp_path / "parts.jsonl").read_text() == (tmp_path / "whole.jsonl").read_text()
    assert len({str(e.messages[1:]) for e in read_episodes(tmp_path / "whole.jsonl", pytest.fail)}) > 6


@pytest.mark.parametrize(
    ("name", "flags", "message"),
    [
        ("mine.jsonl", [], "no collection to resume"),
        ("mine.jsonl/out.jsonl", [], "Cannot write"),
        ("out.csv", [], "FILE.jsonl"),
        ("out.jsonl", ["--keep=good"], "least reward"),
        ("out.jsonl", ["--samples=0"], "samples"),
    ],
)
def test_bad_input_is_refused_and_nothing_is_lost(tmp_path, capsys, name, flags, message):
    (tmp_path / "mine.jsonl").write_text("mine")
    assert collect(tmp_path / name, "--policy=expert", *flags) == 2
    assert message in capsys.readouterr().err
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


TFDS = """
    import numpy as np
    import tensorflow_datasets as tfds
    from agent_rl.commands import main
    from agent_rl.data import datasets
    from tests import small

    def collect(out, *flags):
        return main(["collect", "--policy=expert", f"--out={out}", *flags, *small.flags()])

    folder = sys.argv[1]
    assert collect("tfds:letters", "--max-tasks=2") == collect("tfds:letters") == 0
    assert collect(f"{folder}/l.jsonl") == 0
    assert list(datasets.read("tfds:letters", sys.exit)) == list(datasets.read(f"{folder}/l.jsonl", sys.exit))
    assert len(list(datasets.read("tfds:letters:train[:50%]", sys.exit))) == 3
    assert tfds.data_source("letters", split="train")[5]["task_id"] == b"train5"
    assert collect("tfds:Letters") == collect("tfds:ai2_arc") == 2
    flags = small.flags(method="sft", steps=1, sft__data="tfds:letters", warm_start__steps=0)
    assert main(["train", "--config=tiny", f"--workdir={folder}/run", *flags]) == 0

    MESSAGES = [{"role": "user", "content": "½?"}, {"role": "assistant", "content": "Half."}]

    class Chats(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            messages = tfds.features.Sequence({"role": np.str_, "content": np.str_})
            features = tfds.features.FeaturesDict({"messages": messages})
            info = tfds.core.DatasetInfo(builder=self, features=features)
            info.initialize_from_bucket = lambda: None
            return info

        def _split_generators(self, manager):
            return {"train": self._generate_examples()}

        def _generate_examples(self):
            yield 0, {"messages": MESSAGES}

    assert [episode.messages for episode in datasets.read("tfds:chats", sys.exit)] == [MESSAGES]
    assert "tensorflow" not in sys.modules
"""


@pytest.mark.slow
def test_a_tfds_set_is_written_and_trained_on_without_tensorflow_or_a_network(tmp_path, pytestconfig):
    (tmp_path / "script.py").write_text(textwrap.dedent(OFFLINE + TFDS), encoding="utf-8")
    variables = os.environ | {
        "TFDS_DATA_DIR": str(tmp_path / "data"),
        "PYTHONPATH": str(pytestconfig.rootpath),
    }
    done = subprocess.run(
        [sys.executable, tmp_path / "script.py", tmp_path], env=variables, capture_output=True
    )
    assert done.returncode == 0, done.stderr.decode()
