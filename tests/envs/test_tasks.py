import csv
import datetime
import io
import itertools
import json
import os
import subprocess
import sys
import textwrap

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agent_rl import Task, UsageError
from agent_rl.data import task_files, tasks
from agent_rl.data.tasks import load_tasks
from agent_rl.envs.sokoban import Sokoban
from agent_rl.envs.splits import check_disjoint

TABLE = 'id,question,answer,family\na,"Two, plus 2?",4,sum\nb,Où est Zoë?,Köln,place\n'
EXPECTED = [
    Task("a", {"question": "Two, plus 2?", "answer": "4"}, "sum"),
    Task("b", {"question": "Où est Zoë?", "answer": "Köln"}, "place"),
]
ROWS = [{"id": task.id, **task.data, "family": task.family} for task in EXPECTED]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
SEMICOLONS = "id;question;answer;family\na;Two, plus 2?;4;sum\nb;Où est Zoë?;Köln;place\n"
seeded = settings(max_examples=100, derandomize=True, deadline=None, database=None)


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")

    def read(name, content):
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_tasks(str(folder / name), "train", object)

    return read


SAVED = {
    "clean.csv": TABLE,
    "mark.csv": TABLE.encode("utf-8-sig"),
    "wide.csv": TABLE.encode("utf-16"),
    "western.csv": TABLE.encode("cp1252"),
    "widest.csv": TABLE.encode("utf-32"),
    "western.jsonl": LINES.encode("cp1252"),
    "wrapped_lines.jsonl": LINES.replace(', "a', ',\n"a'),
    "windows.CSV": TABLE.replace("\n", "\r\n"),
    "mac.csv": TABLE.replace("\n", "\r"),
    "blank.csv": "\n" + TABLE.replace("\n", "\n\n") + ",,,\n",
    "semicolons.csv": SEMICOLONS,
    "hint.csv": "sep=;\n" + SEMICOLONS,
    "tabs.tsv": SEMICOLONS.replace(";", "\t"),
    "quoted.tsv": '"Two" tasks\n' + SEMICOLONS.replace(";", "\t").replace("Köln", '"Köln"'),
    "case.csv": TABLE.replace("id,question,answer", "ID, Question ,ANSWER"),
    "title.csv": "My tasks\n" + TABLE,
    "padded_title.csv": "My tasks;;;\n;;;\n" + SEMICOLONS,
    "title_with_comma.csv": "Tasks, second draft\n\n" + TABLE,
    "pandas.csv": "".join(f"{n or ''},{line}\n" for n, line in enumerate(TABLE.splitlines())),
    "clean.jsonl": LINES,
    "windows.jsonl": LINES.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
    "case.jsonl": LINES.replace('"id"', '"ID"'),
    "saved.jsonl": "\n".join(json.dumps(vars(task)) for task in EXPECTED),
    "list.json": json.dumps(ROWS, indent=2),
    "wrapped.json": json.dumps({"version": 1, "tasks": ROWS}).encode("utf-16"),
    "lines.json": LINES,
}

BROKEN = {
    "quote.csv": (TABLE + 'c,"Open,1,sum\n', "line 4: a quotation mark is never closed"),
    "inside.csv": (TABLE + 'c,"Emma" is by whom?,Austen,book\n', "line 4: text follows the quotation mark"),
    "inches.tsv": ('q\ta\n"To be\tHamlet\nHow long is 12"\ta foot\n', "line 2: .* takes in the next rows"),
    "text.parquet": (TABLE, "not Parquet"),
    "long.csv": (TABLE + "c,Two, plus 3?,5,sum\n", "line 4: 5 cells, but the header has 4"),
    "short.csv": (TABLE + "Total\n", "line 4: 1 of 4 cells"),
    "twice.csv": (TABLE + "a,x,1,sum\n", "line 4: the id 'a' is used twice"),
    "columns.csv": ("q,Q\nx,y\n", "line 1: the column 'q' is there twice"),
    "headless.csv": ("x,4\ny,5\n", "line 1: '4' is no column name"),
    "nul.csv": (TABLE + "c\0", "line 4: a NUL byte"),
    "damaged.csv": (TABLE.encode() + b"c,\xff,1,sum\n", "line 4: the text is not UTF-8"),
    "marked.csv": (b"\xef\xbb\xbf" + TABLE.encode("cp1252"), "line 3: the text is not UTF-8"),
    "japanese.csv": ("q\n元気、です\n".encode("shift_jis"), "line 2: the text is not UTF-8"),
    "comma.json": ('{"tasks": [\n{"a": 1}\n{"a": 2}]}', "line 1: not valid JSON .* of line 3"),
    "open.json": ('[{"a": 1},\n{"a": 2}', "not valid JSON"),
    "lists.jsonl": ('[{"a": 1}]\n[{"a": 2}]', "line 1: a task must be an object"),
    "header.csv": ("id,question\n", "has no tasks"),
    "empty.jsonl": ("", "has no tasks"),
    "cut.jsonl": ('{"a": 1}\n{"a": 2\n{"a": 3}\n', "line 2: not valid JSON"),
    "text.jsonl": (LINES + '"hello"', "line 3: a task must be an object"),
    "deep.json": ("[" * 100_000, "line 1: nested too deeply"),
    "splits.json": ('{"train": [], "test": []}', "must hold a list of tasks"),
    "book.xlsx": ("PK", "Use a file that ends in .jsonl"),
}


@pytest.mark.parametrize("name", SAVED)
def test_files_as_people_save_them_read_like_clean_ones(read, name):
    assert read(name, SAVED[name]) == EXPECTED


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_file_is_named_with_its_line_and_cause(read, name):
    content, message = BROKEN[name]
    with pytest.raises(UsageError, match=f"{name}.*{message}"):
        read(name, content)


@pytest.mark.parametrize("text", ["Ã©", "\x1b[31m\x01", "+AGE-", '<?xml encoding="cp1252"?> é'])
def test_valid_utf_8_is_never_taken_for_another_encoding(read, text, caplog):
    assert read("t.tsv", f"q\ta\n{text}\tx\n")[0].data["q"] == text and not caplog.text


def test_windows_1252_is_noticed_however_late_it_shows(read, caplog):
    found = read("t.csv", b"q,a\n" + b"x" * 300_000 + b",y\n5\x80,caf\xe9")
    assert found[1].data == {"q": "5€", "a": "café"} and "line 3" in caplog.text


def test_a_cell_of_several_lines_keeps_its_indentation(read):
    assert read("t.csv", 'id,board\na,"  ##\n #@#\n"\n')[0].data == {"board": "  ##\n #@#\n"}


@pytest.mark.parametrize("texts", [['"Emma" is by whom?', '"Yes"'], ['"To be, or', "Who?", "Why?"]])
def test_tsv_without_quoting_keeps_its_quotation_marks(read, texts, caplog):
    found = read("t.tsv", "q\ta\n" + "".join(f"{text}\tx\n" for text in texts))
    assert [task.data["q"] for task in found] == texts and "line 2" in caplog.text


def test_tsv_may_quote_code_that_is_indented_with_tabs(read):
    (task,) = read("t.tsv", 'q\ta\nMend it.\t"if a:\n\treturn 1"\n')
    assert task.data == {"q": "Mend it.", "a": "if a:\n\treturn 1"}


def test_parquet_gives_tasks_unless_the_environment_reads_it(tmp_path):
    class Own:
        def read_tasks(self, path):
            return [Task("own")]

    path = str(tmp_path / "t.parquet")
    more = {"on": datetime.date(2024, 2, 1), "info": {"x": float("nan")}, "__index_level_0__": 7}
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([ROWS[0] | more]), path)
    expected = [Task("a", EXPECTED[0].data | {"on": "2024-02-01", "info": {"x": None}}, "sum")]
    assert load_tasks(path, "train", object) == load_tasks(path, "train", Sokoban) == expected
    assert load_tasks(path, "train", Own) == [Task("own")]


def test_ids_that_are_left_out_do_not_depend_on_the_order(read):
    one, other = read("t.csv", "q\nx\ny\nx\n"), read("t.csv", "q\ny\nx\n")
    assert len({task.id for task in one}) == 3
    assert one[:2] == other[::-1]


CELL = st.text('ab é,;|\t"\n', max_size=8).map(lambda text: f"x{text}x")


@seeded
@given(
    st.lists(st.tuples(CELL, CELL, CELL), min_size=1, max_size=5),
    st.sampled_from(",;\t"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_what_the_csv_module_writes_reads_back(read, rows, delimiter, quoting, encoding):
    out = io.StringIO()
    csv.writer(out, delimiter=delimiter, quoting=quoting).writerows([("p", "q", "r"), *rows])
    found = read("t.csv", out.getvalue().encode(encoding))
    assert [task.data for task in found] == [dict(zip("pqr", row, strict=True)) for row in rows]


PIECES = [*'a1,;"{}[]:\n\r\t \ufeff', "sep=", "id", '"id"', "null", TABLE, LINES]


@seeded
@given(st.lists(st.sampled_from(PIECES)).map("".join), st.sampled_from(task_files.SUFFIXES))
def test_any_text_gives_tasks_or_a_message_that_names_the_file(read, text, suffix):
    try:
        found = read(f"noise{suffix}", text)
    except UsageError as error:
        assert f"noise{suffix}" in str(error)
    else:
        assert len({task.id for task in found}) == len(found) > 0


def test_the_limits_hold(read, monkeypatch):
    monkeypatch.setattr(task_files, "MAX_TASKS", 2)
    assert len(read("t.csv", TABLE)) == 2
    with pytest.raises(UsageError, match="more than 2 tasks"):
        read("t.csv", TABLE + "c,x,1,sum\n")
    for name, row in (("t.csv", "a,b\n"), ("t.jsonl", '{"a": 1}\n')):
        with pytest.raises(UsageError, match="more than 2 tasks"):
            read(name, row * 500 + '"never reached')
    with pytest.raises(UsageError, match="more than 2 tasks"):
        tasks.as_tasks("endless", lambda: ({"n": n} for n in itertools.count()))


def test_a_huge_file_is_refused_unread(tmp_path):
    with open(tmp_path / "huge.jsonl", "wb") as file:
        file.truncate(task_files.MAX_BYTES + 1)
    with pytest.raises(UsageError, match="limit of 1,024 MiB"):
        load_tasks(file.name, "train", object)


def test_generators_are_asked_for_the_split(tmp_path, monkeypatch):
    class Own:
        def tasks(self, split):
            yield Task(7, {"split": split, "n": np.int64(1)})

    assert load_tasks(None, "test", Own) == [Task("7", {"split": "test", "n": 1})]
    assert load_tasks("split:hard", "test", Own)[0].data["split"] == "hard"
    (tmp_path / "my_source.py").write_text("def make(split):\n    return {'test': [{'id': split}]}[split]")
    monkeypatch.syspath_prepend(tmp_path)
    assert load_tasks("my_source:make", "test", object) == [Task("test")]
    with pytest.raises(UsageError, match=r"KeyError: 'train' \(.*my_source.py:2\)"):
        load_tasks("my_source:make", "train", object)
    with pytest.raises(UsageError, match=r"no tasks\(split\) method"):
        load_tasks(None, "train", object)
    with pytest.raises(UsageError, match="There is no file missing.csv"):
        load_tasks("missing.csv", "train", object)


def test_overlap_is_found_by_content_across_formats(read):
    train = read("t.jsonl", '{"id": 1, "Question": "2+2", "answer": 4}')
    check_disjoint({"train": train * 2, "test": read("t.csv", "id,question,answer\n1,2+3,5\n")})
    with pytest.raises(UsageError, match="1 of the 2 test tasks.*test task '9' is train task '1'"):
        check_disjoint({"train": train, "test": read("t.csv", "id,answer,question\n8,5,2+3\n9,4,2+2\n")})
    check_disjoint({"train": [Task("a")], "test": [Task("b")]})
    with pytest.raises(UsageError, match="overlap"):
        check_disjoint({"train": [Task("a")], "validation": [Task("b")], "test": [Task("a")]})


OFFLINE = """
    import sys

    def refuse(event, arguments):
        if event in ("socket.connect", "socket.getaddrinfo"):
            raise SystemExit(f"tried the network: {arguments}")

    sys.addaudithook(refuse)
"""
PREPARE = """
    import numpy as np
    import tensorflow_datasets as tfds
    from agent_rl.data.tasks import load_tasks

    class Sums(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            features = tfds.features.FeaturesDict({"question": tfds.features.Text(), "answer": np.int64})
            return tfds.core.DatasetInfo(builder=self, features=features, disable_shuffling=True)

        def _split_generators(self, manager):
            return {"train": self._generate_examples(0, 10), "test": self._generate_examples(10, 12)}

        def _generate_examples(self, start, stop):
            return ((n, {"question": f"½ of {2 * n}?", "answer": n}) for n in range(start, stop))

    assert len(load_tasks("tfds:sums", "train", object)) == 10
"""
READ = """
    import pytest
    from agent_rl import UsageError
    from agent_rl.envs.splits import check_disjoint
    from agent_rl.data.tasks import load_tasks

    def load(source):
        return load_tasks(source, "test", object)

    head, tail = load("tfds:sums:train[:80%]"), load("tfds:sums:1.0.0:train[80%:]")
    expected = [{"question": f"½ of {2 * n}?", "answer": n} for n in range(10)]
    assert [task.data for task in head + tail] == expected
    assert len(head) == 8
    assert [task.data["answer"] for task in load("tfds:sums")] == [10, 11]
    check_disjoint({"train": head, "test": tail})
    with pytest.raises(UsageError, match="overlap"):
        check_disjoint({"train": head, "test": load("tfds:sums:train[70%:]")})
    with pytest.raises(UsageError, match="Unknown split 'dev'"):
        load("tfds:sums:dev")
    with pytest.raises(UsageError, match="no dataset 'summs'"):
        load("tfds:summs")

    def stop(builder, **_):
        raise UsageError(f"would download {builder.name}")

    sys.modules["tensorflow_datasets"].core.DatasetBuilder.download_and_prepare = stop
    for name in ("gsm8k", "ai2_arc"):
        with pytest.raises(UsageError, match=f"would download {name}"):
            load(f"tfds:{name}")
    assert "tensorflow" not in sys.modules
"""


@pytest.mark.slow
def test_tfds_prepares_and_slices_without_tensorflow_or_a_network(tmp_path):
    for script in (PREPARE, READ):  # The reader has only the files, without the builder's code.
        (tmp_path / "script.py").write_text(textwrap.dedent(OFFLINE + script), encoding="utf-8")
        variables = {**os.environ, "TFDS_DATA_DIR": str(tmp_path / "data")}
        done = subprocess.run([sys.executable, tmp_path / "script.py"], env=variables, capture_output=True)
        assert done.returncode == 0, done.stderr.decode()
