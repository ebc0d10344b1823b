import pytest

from agent_rl.data.skills import Skill
from agent_rl.envs.sokoban import Sokoban
from agent_rl.errors import UsageError

CLEAN = "  ####\n###  #\n#@$ .#\n# *  #\n######\n"
BOARD = "######\n###__#\n#@$_.#\n#_*__#\n######"
TINY = "#####\n#@$.#\n#####"


def boards(tmp_path, content):
    path = tmp_path / "levels.sok"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return [task.data["board"] for task in Sokoban().read_tasks(path)]


FORMS = {
    "clean": CLEAN,
    "dashes": CLEAN.replace(" ", "-"),
    "underscores": CLEAN.replace(" ", "_"),
    "letters": CLEAN.translate(str.maketrans("@$*", "pbB")),
    "crlf_and_bom": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old_mac": CLEAN.replace("\n", "\r"),
    "utf16": CLEAN.encode("utf-16"),
    "latin1": ("Author: Caf\xe9\n" + CLEAN).encode("latin-1"),
    "japanese": ("Author: 元気、です\n" + CLEAN).encode("shift_jis"),
    "indented_and_padded": "".join(f"\t{row}  \n" for row in CLEAN.splitlines()),
    "no_break_spaces": CLEAN.replace(" ", "\u00a0"),
    "run_length": "2-4#|3#2-#|#@$-.#|#-*2-#|3(2#)",
    "run_length_over_lines": "2-4#|3#2-#|\n#@$-.#|#-*2-#|6#",
    "prose": f"My #1 set, $5.\n##########\n\n# Level 1 #\n1\n{CLEAN}TITLE: #1\nauthor: a@b.c\n-----\n***\n",
    "semicolons": f"; 1\n;#@$.#\n{CLEAN.replace('.#', '.# ; here')};end",
    "comment_block": f"COMMENT:\n{TINY}\ncomment-end:\n{CLEAN}Comment: see\n#@$x\nComment-End:\n",
    "one_line_comment": f"Comment: easy\n{CLEAN}Comment:\n{TINY}\nComment-End:",
}


@pytest.mark.parametrize("form", FORMS)
def test_every_usual_form_gives_the_same_board(tmp_path, form):
    assert boards(tmp_path, FORMS[form]) == [BOARD]


def test_levels_keep_their_order_and_small_ones_carry_a_solution(tmp_path):
    assert boards(tmp_path, f"{CLEAN}Title: one\n{TINY}\n\n{CLEAN}") == [BOARD, TINY, BOARD]
    tasks = Sokoban().read_tasks(tmp_path)
    assert len({task.id for task in tasks}) == 3
    assert tasks[0].privileged == Skill("", "Solved.", "", "right, right").text


def test_run_length_levels_on_consecutive_lines_are_separate(tmp_path):
    assert boards(tmp_path, "5#|#@$.#|5#\n2-4#|3#2-#|#@$-.#|#-*2-#|6#\n") == [TINY, BOARD]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("; a\n#####\n#-$.#\n#####", "line 2: the board needs one player"),
        ("######\n#@$$.#\n######", "line 1: the board has 2 boxes .* and 1 targets"),
        ("#####\n#@$.#\n## ##", "line 1: the board is not closed"),
        ("######\n#@$#.#\n######", "walled off"),
        (f"{TINY}\n\n######\n#@$x.#\n######", "line 6: cannot read the row"),
        ("99999999999#|#@$.#|5#", "the limit is 64x64"),
        ("9(9(9(9(9(9(9(9(9(#)))))))))|#@$.#", "line 1: cannot read the row"),
        ("", "Found no Sokoban level"),
        (bytes(range(256)), "Found no Sokoban level"),
    ],
    ids=range(9),
)
def test_a_bad_file_is_named_with_its_line_and_cause(tmp_path, content, message):
    with pytest.raises(UsageError, match=message) as error:
        boards(tmp_path, content)
    assert "levels.sok" in str(error.value)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(UsageError, match="no level file or folder at .*absent.xsb"):
        Sokoban().read_tasks(tmp_path / "absent.xsb")


def test_all_boxoban_levels_load_unchanged(test_data):
    tasks = Sokoban().read_tasks(test_data / "boxoban")
    files = sorted((test_data / "boxoban").rglob("*.txt"))
    rows = [line for file in files for line in file.read_text().splitlines() if line.startswith("#")]
    assert len({task.id for task in tasks}) == 3000
    assert [row for task in tasks for row in task.data["board"].replace("_", " ").split("\n")] == rows
