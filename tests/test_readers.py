"""Every reader of users' files keeps the limit in docs/limits.md, and answers damage with a UsageError.

The readers of task files and of logs also have property tests of their own.
"""

import dataclasses
import json
import pathlib
import random
import re

import jinja2
import numpy as np
import pytest
import safetensors.numpy
from etils import epath

from agent_rl import UsageError, files, presets
from agent_rl.analysis.report import write_report
from agent_rl.chat import Chat
from agent_rl.data.logs.reader import read_episodes
from agent_rl.data.skills import Skill, read_skills, to_document
from agent_rl.data.tasks import load_tasks
from agent_rl.envs.sokoban import Sokoban
from agent_rl.model import read_architecture
from agent_rl.model.tensors import INDEX_FILE, find_tensors
from agent_rl.runs import studies
from agent_rl.runs.store import folder as run_folder
from tests.analysis import made_up
from tests.chat.families import make_folder
from tests.checkpoints import SMALL
from tests.damage import damage, damage_bytes

LEVELS = b"; 1\n  ####\n###  #\n#@$ .#\n# *  #\n######\nTitle: one\n\n5#|#@$.#|5#\n"


def documents(module):
    for name in ("lxml", "pypdfium2", "rapidfuzz", "reportlab"):
        pytest.importorskip(name)
    return pytest.importorskip(f"agent_rl.envs.documents.{module}")


@pytest.mark.parametrize(
    ("row", "name", "read"),
    [
        ("Tasks", "tasks.csv", lambda path: load_tasks(str(path), "train", object)),
        ("Sokoban levels", "levels.xsb", lambda path: Sokoban().read_tasks(path.parent)),
        ("Skills", "skills.json", lambda path: read_skills(str(path))),
        ("A config or a study", "config.py", presets.resolve),
        ("A config or a study", "study.json", lambda path: studies.resolve(str(path), "out")),
        ("A model's `tokenizer.json`", "tokenizer.json", lambda path: Chat.load(path.parent)),
        ("Its other JSON", "chat_template.jinja", lambda path: Chat.load(path.parent)),
        ("Its other JSON", "config.json", lambda path: read_architecture(path.parent)),
        ("Its other JSON", INDEX_FILE, lambda path: find_tensors(epath.Path(path.parent))),
        (
            "A run's `config.json`",
            "config.json",
            lambda path: run_folder.read_config(epath.Path(path.parent)),
        ),
        ("A run's `config.json`", "config.json", lambda path: write_report([path.parent], "unused.html")),
        ("A PDF", "paper.pdf", lambda path: documents("pairs").single(path)),
        ("JATS XML", "paper.xml", lambda path: documents("jats").read_bytes(path)),
        ("A JATS DTD", "jats.dtd", lambda path: documents("checks").find_dtd(str(path))),
    ],
)
def test_a_file_past_the_stated_limit_is_refused_unread(tmp_path, monkeypatch, row, name, read):
    table = (pathlib.Path(__file__).parents[1] / "docs/limits.md").read_text()
    stated = re.search(rf"^\| {re.escape(row)}[^|]*\| ([\d,]+) MiB", table, re.MULTILINE)[1]
    with open(tmp_path / name, "wb") as file:
        file.truncate(int(stated.replace(",", "")) * files.MIB + 1)
    monkeypatch.setattr(type(epath.Path()), "read_bytes", lambda path: pytest.fail(f"{path} was read"))
    with pytest.raises(UsageError, match=f"{name} is over the limit of {stated} MiB"):
        read(tmp_path / name)


@pytest.mark.parametrize(
    ("values", "message"),
    [('"seeds": range(10**12)', "100 seeds"), ('"arms": {f"a{n}": {} for n in range(25)}', "25 arms")],
)
def test_a_study_too_large_to_report_is_refused(tmp_path, values, message):
    (tmp_path / "study.py").write_text(
        f'get_config = lambda: {{"base": "tiny", "arms": {{"a": {{}}}}, {values}}}'
    )
    with pytest.raises(UsageError, match=message):
        studies.resolve(str(tmp_path / "study.py"), "out")


def test_a_folder_that_links_to_itself_is_read_once(tmp_path):
    (tmp_path / "levels.xsb").write_bytes(LEVELS)
    made_up.append(tmp_path / "inner/log.jsonl", made_up.episode("a", True).to_record())
    (tmp_path / "inner/back").symlink_to(tmp_path)
    assert len(Sokoban().read_tasks(tmp_path)) == 2
    assert len(list(read_episodes(tmp_path, pytest.fail))) == 1


def survivors(path, read, rounds):
    """What `read` makes of damaged copies of the file. It may raise nothing but a UsageError."""
    good, draw, results = path.read_bytes(), random.Random(0), []
    read()
    for number in range(rounds):
        if path.suffix == ".json" and number % 4:
            path.write_text(json.dumps(damage(json.loads(good), draw)))
        elif path.suffix == ".jsonl" and number % 4:
            rows = damage([json.loads(line) for line in good.splitlines()], draw)
            path.write_text("\n".join(map(json.dumps, rows if isinstance(rows, list) else [rows])))
        else:
            path.write_bytes(damage_bytes(good, draw))
        try:
            results.append(read())
        except UsageError:
            continue
    path.write_bytes(good)
    return results


def written(path, value):
    path.write_text(json.dumps(value))
    return path


def test_damaged_skills_are_refused_or_have_text(tmp_path):
    path = written(tmp_path / "skills.json", to_document([Skill("a", "b", "c", "d")] * 2))
    found = survivors(path, lambda: read_skills(str(path)), 300)
    assert 0 < len(found) < 300 and all(skill.text for skills in found for skill in skills)


def test_damaged_levels_are_refused_or_playable(tmp_path):
    (tmp_path / "levels.sok").write_bytes(LEVELS)
    found = survivors(tmp_path / "levels.sok", lambda: Sokoban().read_tasks(tmp_path), 200)
    assert 0 < len(found) < 200
    assert all(Sokoban().reset(task).state_key == task.data["board"] for tasks in found for task in tasks)


def test_a_damaged_config_is_refused_or_can_be_stored_again(tmp_path):
    path = written(tmp_path / "config.json", dataclasses.asdict(presets.resolve("sokoban_tiny")))
    found = survivors(path, lambda: presets.resolve(path), 300)
    assert 0 < len(found) < 300
    for config in found:
        assert presets.resolve(json.loads(json.dumps(dataclasses.asdict(config)))) == config


def test_a_damaged_study_is_refused_or_has_its_baseline(tmp_path):
    arms = {"a": {"method": "grpo"}, "b": {"teacher": {"weight": 0.5}, "eval.temperatures": [0]}}
    path = written(
        tmp_path / "study.json", {"base": {"steps": 2}, "arms": arms, "seeds": [1], "baseline": "b"}
    )
    found = survivors(path, lambda: studies.resolve(str(path), "out"), 200)
    assert 0 < len(found) < 200
    assert all(study.baseline in arms for study in found for arms in study.runs.values())


@pytest.mark.parametrize("family", ["llama", "qwen2", "gemma3_text"])
def test_a_damaged_model_config_is_refused_or_describes_each_layer(tmp_path, family):
    rope = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 64}
    more = {"rope_scaling": rope, "rope_theta": 1e4, "rms_norm_eps": 1e-5, "sliding_window": 6}
    path = written(tmp_path / "config.json", SMALL | more | {"model_type": family})
    found = survivors(path, lambda: read_architecture(tmp_path), 200)
    assert 0 < len(found) < 200 and all(len(arch.windows) == arch.layers for arch in found)


@pytest.mark.parametrize("name", [INDEX_FILE, "part.safetensors"])
def test_damaged_weights_are_refused_or_lie_within_their_file(tmp_path, name):
    safetensors.numpy.save_file({"a": np.ones(2), "b": np.ones(1)}, tmp_path / "part.safetensors")
    written(tmp_path / INDEX_FILE, {"metadata": {}, "weight_map": dict.fromkeys("ab", "part.safetensors")})
    size = (tmp_path / "part.safetensors").stat().st_size
    found = survivors(tmp_path / name, lambda: find_tensors(epath.Path(tmp_path)), 150)
    assert 0 < len(found) < 150 and all(tensor.stop <= size for each in found for tensor in each.values())


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer_config.json", "generation_config.json"])
def test_a_damaged_tokenizer_is_refused_or_can_stop(tmp_path, name):
    make_folder("tiny", tmp_path)
    written(tmp_path / "generation_config.json", {"eos_token_id": [1, 2], "top_k": 5})
    found = survivors(tmp_path / name, lambda: Chat.load(tmp_path), 40)
    assert 0 < len(found) < 40 and all(type(stop) is int for chat in found for stop in chat.stop_ids)


def test_a_damaged_run_header_is_refused_or_gives_a_config(tmp_path):
    path = written(tmp_path / "config.json", {"format_version": 1, "config": {"steps": 2}, "tasks": "0"})
    found = survivors(path, lambda: run_folder.read_config(epath.Path(tmp_path)), 100)
    assert 0 < len(found) < 100


@pytest.fixture(scope="module")
def templates():
    return jinja2.Environment(loader=jinja2.PackageLoader("agent_rl.analysis.report", "."), autoescape=True)


@pytest.mark.parametrize(
    "name",
    ["config.json", "metrics.jsonl", "evals.jsonl", "skills.json", "episodes/skill_sd-test-000002.jsonl"],
)
def test_a_damaged_run_is_refused_or_reported(tmp_path, monkeypatch, templates, name):
    # Compiling the templates anew would take most of the time.
    monkeypatch.setattr(jinja2, "Environment", lambda **_: templates)
    run = made_up.write_run(tmp_path / "run", "skill_sd", steps=2, tasks=2)
    assert survivors(run / name, lambda: write_report([run], tmp_path / "report.html"), 40)


@pytest.mark.parametrize("suffix", [".pdf", ".xml"])
def test_a_damaged_article_is_refused_or_can_be_read_and_scored(tmp_path, suffix):
    pdf, scoring = documents("pdf"), documents("scoring")
    paths = tmp_path / "paper.pdf", tmp_path / "paper.xml"
    for path, data in zip(paths, documents("articles").generate(0, "easy"), strict=True):
        path.write_bytes(data)

    def read():
        document, truth = (path.read_bytes() for path in paths)
        pdf.validate(document)
        return pdf.read_pages(document), scoring.score(truth, truth)["score"]

    found = survivors(tmp_path / f"paper{suffix}", read, 80)
    assert 0 < len(found) < 80 and all(pages and score == 1 for pages, score in found)
