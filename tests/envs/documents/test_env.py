import subprocess
import sys

import pytest

from agent_rl.envs import contract
from agent_rl.envs.documents import Documents, articles
from agent_rl.episode import Action, Task, ToolCall
from agent_rl.errors import UsageError

TRUTH = articles.generate(200)[1].decode()


@pytest.mark.parametrize("level", ["easy", "standard"])
def test_it_keeps_the_contract(level):
    contract.check("documents", kwargs={"level": level, "sandbox": "none"})


def test_only_a_submission_earns_anything(start):
    env = start()
    write = ToolCall("write_file", {"path": "article.xml", "content": TRUTH})
    step = env.step(Action(calls=(write, ToolCall("check"))))
    assert (step.done, step.reward, step.completion) == (False, None, None)
    step = env.step(Action(calls=(ToolCall("submit"), write)))
    assert (step.done, step.success, step.completion, step.metrics["f1_title"]) == (True, True, 1, 1)
    assert step.observation == ["Submitted.", "Error: not run, as it came after submit"]


@pytest.mark.parametrize(("old", "new", "completion"), [("article-title", "x", 0.75), ("</body>", "", 0)])
def test_the_easy_level_gives_partial_credit_to_well_formed_work(start, call, old, new, completion):
    env = start(level="easy")
    number = next(n for n in range(200, 300) if b"<sec>" not in articles.generate(n, "easy")[1])
    env.reset(Task("one", {"article": number}))
    truth = articles.generate(number, "easy")[1].decode()
    call(env, "write_file", path="article.xml", content=truth.replace(old, new))
    step = env.step(Action(calls=(ToolCall("submit"),)))
    assert (step.done, step.success, step.completion) == (True, False, completion)
    assert "f1_tables" not in step.metrics


@pytest.mark.parametrize(
    ("name", "arguments", "error"),
    [
        ("read_page", {"page": 0}, "the pages are 1 to"),
        ("read_page", {"page": "one"}, "expected read_page(page: int)"),
        ("write_file", {"path": "a"}, "expected write_file(path: str, content: str)"),
        ("write_file", {"path": "", "content": ""}, "Not a regular file"),
        ("write_file", {"path": "a\0", "content": ""}, "Invalid file name"),
        ("write_file", {"path": "a", "content": "\ud800"}, "not valid UTF-8"),
        ("write_file", {"path": "../a", "content": ""}, "Permission denied"),
        ("edit_file", {"path": "a.py", "old": "a", "new": "b"}, "a.py: No such file or directory"),
        ("edit_file", {"path": "article.pdf", "old": "a", "new": "b"}, "not valid UTF-8"),
        ("run_script", {"path": "a.py"}, "a.py: No such file or directory"),
        ("check", {}, "article.xml: No such file or directory"),
        ("submit", {}, "article.xml: No such file or directory"),
        ("grade", {}, "unknown tool 'grade'"),
    ],
)
def test_a_bad_call_gets_an_error_and_the_episode_goes_on(start, name, arguments, error):
    step = start().step(Action(calls=(ToolCall(name, arguments),)))
    assert step.observation[0].startswith("Error: ") and error in step.observation[0]
    assert not step.done


def test_the_easy_level_runs_no_code(start, call):
    assert "unknown tool" in call(start(level="easy"), "run_script", path="pages.txt")


def test_a_script_is_mended_by_replacement(start, call):
    env = start()
    call(env, "write_file", path="-a.py", content="prnt(1, 1)")
    assert "NameError" in call(env, "run_script", path="-a.py")
    assert "not found" in call(env, "edit_file", path="-a.py", old="print", new="x")
    assert "occurs 2 times" in call(env, "edit_file", path="-a.py", old="1", new="2")
    assert call(env, "edit_file", path="-a.py", old="prnt", new="print") == "Edited."
    assert call(env, "run_script", path="-a.py") == "1 1\nExit code 0"


def test_the_truth_is_out_of_reach(bubblewrap, tmp_path, write_pair, start, call):
    write_pair(tmp_path / "a")
    env, truth = start(tmp_path, sandbox="bubblewrap"), str(tmp_path / "a.xml")
    code = f"import os; print(sorted(os.listdir()), os.path.exists({truth!r}))\n"
    code += f"os.symlink({truth!r}, 'article.xml')"
    call(env, "write_file", path="a.py", content=code)
    assert call(env, "run_script", path="a.py") == "['a.py', 'article.pdf', 'pages.txt'] False\nExit code 0"
    for name in ("check", "submit"):
        assert "Permission denied" in call(env, name)


def test_the_check_does_not_depend_on_the_truth(tmp_path, write_pair, start, call):
    write_pair(tmp_path / "a", 200, "standard")
    (tmp_path / "a.xml").write_bytes(articles.generate(201)[1])
    reports = []
    for env in (start(), start(tmp_path)):
        call(env, "write_file", path="article.xml", content=TRUTH)
        reports.append(call(env, "check"))
    assert reports[0] == reports[1]
    assert reports[0].endswith("PASSED")


@pytest.mark.parametrize(
    ("content", "findings"),
    [
        ("<article>\n<p></article>", ["not well-formed", "line 2"]),
        ("<article/>", ["coverage: 0%", "missing from page 1", "article-title", "<body> has no <p>"]),
        (
            TRUTH.replace("<body>", "<body>\n<sec>loose<p/></sec>"),
            ["line 2: <sec> has no", "is empty", "inside"],
        ),
        (TRUTH.replace("mixed-citation", "x").replace("name>", "y>"), ["<ref> has no", "<contrib> has no"]),
        (TRUTH.replace("<body>", f"<body><p>{'word ' * 2000}</p>"), ["too long"]),
    ],
    ids=["malformed", "empty", "sections", "parts", "dump"],
)
def test_the_check_names_what_is_wrong(start, call, content, findings):
    env = start()
    call(env, "write_file", path="article.xml", content=content)
    report = call(env, "check")
    assert [finding for finding in findings if finding not in report] == []
    assert report.endswith("FAILED")


def test_the_check_gives_dtd_errors_when_asked(test_data, start, call):
    env = start(dtd=str(test_data / "jats-dtd"))
    call(env, "write_file", path="article.xml", content=TRUTH)
    assert "warning" not in call(env, "check")
    call(env, "edit_file", path="article.xml", old="<body>", new="<body>\n<chapter/>")
    assert "warning: line 2: No declaration for element chapter" in call(env, "check")


def test_an_incomplete_dtd_is_refused(tmp_path):
    (tmp_path / "a.dtd").write_text("<!ELEMENT article EMPTY>")
    with pytest.raises(UsageError, match="whole distribution"):
        Documents(level="easy", dtd=str(tmp_path / "a.dtd"))


@pytest.mark.parametrize(
    ("kwargs", "message"),
    [
        ({"level": "eazy"}, "Did you mean 'easy'"),
        ({"sandbox": False}, "Choose from: bubblewrap, none"),
        ({"script_seconds": 0}, "positive"),
        ({"pass_score": 90}, "at most 1"),
        ({"dtd": "absent"}, "no JATS DTD"),
    ],
)
def test_bad_arguments_are_refused(kwargs, message):
    with pytest.raises(UsageError, match=message):
        Documents(**kwargs)


def test_a_missing_library_gives_the_install_command():
    code = "import sys; sys.modules['lxml'] = None; from agent_rl.envs import registry\n"
    code += "registry.factory('documents')"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "lacks lxml" in result.stderr and "pip install '.[documents]'" in result.stderr
