import collections
import datetime
import json
import os
import subprocess
import sys
import tracemalloc

import pyarrow
import pyarrow.parquet
import pytest

import agent_rl
from agent_rl import Task, UsageError, presets
from agent_rl.data import task_files
from agent_rl.data.tasks import load_tasks
from agent_rl.envs.sources import sample
from agent_rl.runs import studies
from agent_rl.runs.store.folder import as_begun, read_config
from agent_rl.runs.tasks import open_environments
from tests import small

ROWS = [{"id": str(n), "prompt": f"What is {n} + {n}?", "answer": 2 * n} for n in range(40)]
VERL = {
    "data_source": "legs",
    "prompt": [{"role": "system", "content": "Count. " * 20}, {"role": "user", "content": "3 hens?"}],
    "reward_model": {"style": "rule", "ground_truth": "6"},
}


def written(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def ids(keys, splits=("train", "validation", "test"), tasks=None):
    with open_environments(
        presets.resolve({"env.name": "prompts"} | keys), splits=splits, tasks=tasks
    ) as envs:
        return {split: [task.id for task in found] for split, found in envs.tasks.items()}


def test_one_file_is_split_by_a_seeded_share(tmp_path):
    keys = {"env.train_tasks": written(tmp_path / "t.jsonl", ROWS), "env.held_out": 0.1}
    found = ids(keys)
    assert [len(tasks) for tasks in found.values()] == [32, 4, 4]
    assert sorted(sum(found.values(), []), key=int) == [row["id"] for row in ROWS]
    assert ids(keys | {"seed": 5}) == found != ids(keys | {"env.split_seed": 1})
    assert ids(keys, ["test"])["test"] == found["test"]
    assert ids(keys | {"eval.max_validation_tasks": 0}) == found | {"validation": []}
    written(tmp_path / "t.jsonl", ROWS[::-1])
    assert ids(keys) == {split: tasks[::-1] for split, tasks in found.items()}


def test_a_split_with_a_source_keeps_it_and_repeated_tasks_stay_together(tmp_path):
    rows = [{"prompt": row["prompt"]} for row in ROWS[:10]] * 3
    keys = {"env.test_tasks": written(tmp_path / "test.jsonl", ROWS[30:]), "env.held_out": 0.2}
    assert [len(tasks) for tasks in ids(keys, tasks=rows).values()] == [24, 6, 10]
    with pytest.raises(UsageError, match="leaves none of 2 different tasks"):
        ids({"env.held_out": 0.1}, tasks=ROWS[:2])


def test_evaluation_samples_a_sorted_file_and_says_so(tmp_path, caplog):
    rows = [{"id": f"{'ab'[n >= 256]}{n}", "prompt": f"Say {n}."} for n in range(264)]
    keys = {"env.validation_tasks": written(tmp_path / "v.jsonl", rows)}
    found = ids(keys, ["validation"])["validation"]
    assert len(set(found)) == 64 and 1 <= sum(id[0] == "b" for id in found) <= 3
    assert "a seeded sample of 64 of the 264 validation tasks" in caplog.text
    assert ids(keys | {"seed": 1}, ["validation"])["validation"] == found
    assert ids(keys | {"eval.task_seed": 1}, ["validation"])["validation"] != found
    assert ids(keys | {"eval.task_seed": None}, ["validation"])["validation"] == [f"a{n}" for n in range(64)]


def test_the_sample_favours_no_kind_of_task_in_a_cycle():
    kinds = collections.Counter(n % 3 for n in sample(range(3000), 2000, seed=0))
    assert kinds.total() == 2000 and max(kinds.values()) - min(kinds.values()) < 80


def test_a_run_or_study_from_before_the_sample_keeps_the_first_tasks(tmp_path):
    config = presets.resolve("quickstart")
    values = json.loads(presets.load_config(config).to_json())
    del values["eval"]["task_seed"]
    (run := tmp_path / "grpo/seed_0").mkdir(parents=True)
    (run / "config.json").write_text(json.dumps({"format_version": 1, "config": values}))
    assert read_config(run).eval.task_seed is as_begun(config, run).eval.task_seed is None
    for workdir, seed in ((tmp_path, None), (tmp_path / "new", 0)):
        assert studies.resolve("quickstart", str(workdir)).runs[2]["skill_sd"].eval.task_seed == seed


@pytest.mark.parametrize("prompt", [str, lambda text: [VERL["prompt"][0], {"role": "user", "content": text}]])
def test_a_test_question_that_is_also_in_training_is_counted_whatever_its_metadata(prompt, caplog):
    def rows(split, numbers):
        return [
            {"id": f"{split}{n}", "prompt": prompt(f"Legs on {n} hens?"), "from": split, "a": n % 20}
            for n in numbers
        ]

    tasks = {
        "train": rows("a", range(100)),
        "validation": rows("b", range(200, 264)),
        "test": rows("c", range(71, 135)),
    }
    ids({}, tasks=tasks)
    assert "29 of the 64 test tasks open just as a training task does" in caplog.text
    assert "validation tasks open" not in caplog.text


@pytest.mark.parametrize("name", ["examples.guess:Guess", "examples.shop:Shop", "desk"])
def test_tasks_that_differ_get_no_such_warning(name, caplog):
    ids({"env.name": name})
    assert "open just as" not in caplog.text


BILLS = "item,count,weight\napple,3,1.5\npear,4,2\nplum,5,1\n"


@pytest.mark.parametrize(
    ("text", "warning"),
    [
        (BILLS + "Total,12,4.5\n", "line 5: this task looks like a row of totals"),
        (BILLS + "GRAND TOTAL:,,\n", "line 5: this task looks like a row of totals"),
        (BILLS + ",12,4.5\n", "line 5: this task looks like a row of totals"),
        (BILLS + "All fruit,12,\n", "line 5: this task looks like a row of totals"),
        (BILLS.replace("plum", "Subtotal,7,\nplum"), "line 4: this task looks like a row of totals"),
        (BILLS.replace("apple", ",pieces,kg\napple"), "line 2: this task looks like a row of units"),
        (
            BILLS.replace("apple", "name,(1000 pcs),[kg]\napple"),
            "line 2: this task looks like a row of units",
        ),
        (BILLS + "melon,2,\n", None),
        ("q,a\nCapital?,Rome\n2+2?,4\n3+3?,6\n", None),
        ("word,meaning\ntotal,whole\nsum,amount\n", None),
    ],
)
def test_a_row_of_totals_or_units_is_named(tmp_path, caplog, text, warning):
    (tmp_path / "t.csv").write_text(text)
    assert len(load_tasks(str(tmp_path / "t.csv"), "train", object)) == text.count("\n") - 1
    assert warning in caplog.text if warning else not caplog.text


def test_parquet_is_streamed_and_repeated_text_is_held_once(tmp_path):
    rows = [VERL | {"extra_info": {"index": n}} for n in range(3000)]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path := tmp_path / "t.parquet")
    tracemalloc.start()
    found = load_tasks(path, "train", object)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert [task.data for task in found] == rows and peak < 1600 * len(rows)


def test_parquet_with_a_column_twice_is_refused(tmp_path):
    table = pyarrow.table([["2 + 2?"], ["4"], ["5"]], names=["prompt", "answer", "answer"])
    pyarrow.parquet.write_table(table, path := tmp_path / "t.parquet")
    with pytest.raises(UsageError, match="t.parquet: the column 'answer' is there twice"):
        load_tasks(path, "train", object)


def test_no_level_of_a_pandas_index_is_part_of_a_task(tmp_path):
    table = pyarrow.table({"answer": ["4"], "__index_level_0__": [7], "__index_level_1__": [3]})
    pyarrow.parquet.write_table(table, path := tmp_path / "t.parquet")
    assert [task.data for task in load_tasks(path, "train", object)] == [{"answer": "4"}]


def test_parquet_past_the_limit_is_refused_before_its_first_row(tmp_path, monkeypatch):
    pyarrow.parquet.write_table(pyarrow.table({"id": ["twice"] * 3}), path := tmp_path / "t.parquet")
    monkeypatch.setattr(task_files, "MAX_TASKS", 2)
    with pytest.raises(UsageError, match="more than 2 tasks"):
        load_tasks(path, "train", object)


def test_the_sample_of_verls_rows_reads_as_it_is(test_data, tmp_path):
    rows = json.loads((test_data / "inputs/verl-parquet/rows.json").read_text())
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path := tmp_path / "t.parquet")
    assert [task.data for task in load_tasks(path, "train", object)] == rows


def test_the_sample_of_tsv_keeps_its_quotes(test_data):
    (path,) = (test_data / "inputs/tsv-quotes").glob("*.tsv")
    rows = [line.split("\t") for line in path.read_text().splitlines()[1:]]
    assert [[task.id, *task.data.values()] for task in load_tasks(path, "train", object)] == rows


def test_a_module_named_hf_is_still_a_source(tmp_path, monkeypatch):
    (tmp_path / "hf.py").write_text("tasks = lambda split: [{'id': split}]")
    monkeypatch.syspath_prepend(tmp_path)
    assert load_tasks("hf:tasks", "test", object) == [Task("test")]
    del sys.modules["hf"]


@pytest.fixture
def datasets(monkeypatch, tmp_path):
    module = pytest.importorskip("datasets", reason="pip install '.[datasets]' in the checkout")
    monkeypatch.setattr(module.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(module.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(module.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    return module


@pytest.mark.parametrize("form", [None, "numpy", "pandas", "arrow", "streamed"])
def test_a_dataset_reads_alike_in_any_format(datasets, form):
    dataset = datasets.Dataset.from_list(
        [VERL | {"id": 7, "on": datetime.date(2024, 2, 1), "x": float("nan")}]
    )
    dataset = dataset.to_iterable_dataset() if form == "streamed" else dataset.with_format(form)
    assert load_tasks(dataset, "train", object) == [Task("7", VERL | {"on": "2024-02-01", "x": None})]


def test_a_folder_of_datasets_gives_its_splits(datasets, tmp_path):
    parts = {"train": ROWS[:30], "test": ROWS[30:]}
    whole = datasets.DatasetDict({split: datasets.Dataset.from_list(rows) for split, rows in parts.items()})
    whole.save_to_disk(tmp_path / "saved")
    for split in parts:
        whole[split].to_parquet(tmp_path / f"files/data/{split}-00000-of-00001.parquet")
    saved, expected = tmp_path / "saved", load_tasks(parts["test"], "test", object)
    for source in (whole, saved, saved / "test", f"hf:{saved}", f"hf:{tmp_path}/files"):
        assert load_tasks(source, "test", object) == expected
    assert load_tasks(f"hf:{saved}:test", "validation", object) == expected
    assert load_tasks(f"hf:{tmp_path}/files:test[:20%]", "validation", object) == expected[:2]
    for source, message in [
        (saved, "no split 'validation', only train, test"),
        (f"hf:{saved}/test:train", "has no 'train' to choose"),
        (f"hf:{tmp_path}/files", 'Unknown split "validation"'),
        (tmp_path / "files", "write hf:"),
    ]:
        with pytest.raises(UsageError, match=message):
            load_tasks(source, "validation", object)


BY_NAME = """
import os, pathlib, sys
import datasets, pytest
from agent_rl import UsageError
from agent_rl.data.tasks import load_tasks

def refuse(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo"):
        raise SystemExit(f"tried the network: {arguments}")

sys.addaudithook(refuse)
for config in ("main", "hard"):  # The cache as a download of someone/sums leaves it.
    lines = ('{"q": "%s %d"}\\n' % (config, n) for n in range(10))
    pathlib.Path(file := f"{config}.jsonl").write_text("".join(lines))
    builder = datasets.load_dataset_builder("json", data_files={"train": file})
    builder.download_and_prepare()
    target = pathlib.Path(datasets.config.HF_DATASETS_CACHE, "someone___sums", config, "0.0.0", "abc")
    builder.info.dataset_name, builder.info.config_name = "sums", config
    builder.info.write_to_directory(builder.cache_dir)
    os.rename(f"{builder.cache_dir}/json-train.arrow", f"{builder.cache_dir}/sums-train.arrow")
    os.renames(builder.cache_dir, target)

assert len(load_tasks("hf:someone/sums#main", "train", object)) == 10
tail = load_tasks("hf:someone/sums#hard:train[80%:]", "test", object)
assert [task.data["q"] for task in tail] == ["hard 8", "hard 9"]
for source, message in (("hf:someone/sums", "hard, main|main, hard"), ("hf:someone/summs", "summs")):
    with pytest.raises(UsageError, match=message):
        load_tasks(source, "train", object)
"""


@pytest.mark.slow
def test_a_name_is_found_in_the_cache(datasets, tmp_path):
    variables = {**os.environ, "HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    done = subprocess.run([sys.executable, "-c", BY_NAME], env=variables, cwd=tmp_path, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()


@pytest.mark.slow
def test_a_run_trains_on_a_dataset_and_notices_another(datasets, tmp_path):
    dataset = datasets.Dataset.from_list([{"id": str(n), "text": f"say {n}"} for n in range(10)])
    config = small.config(
        method="grpo", steps=1, env__held_out=0.2, eval__max_test_tasks=8, eval__temperatures=[0]
    )
    assert [row["tasks"] for row in agent_rl.train(config, tmp_path / "run", tasks=dataset)] == [2, 2]
    with pytest.raises(UsageError, match="The tasks have changed"):
        agent_rl.train(config, tmp_path / "run", tasks=dataset.select(range(9)))
