"""The manual names what the code has: the public names, the commands' flags, and its own pages."""

import ast
import importlib
import inspect
import operator
import pathlib
import re
import shlex

import pytest
from absl import flags as absl_flags

import agent_rl
from agent_rl import presets
from agent_rl.commands import COMMANDS, _split_overrides

ROOT = pathlib.Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def section(page, title):
    return (ROOT / "docs" / page).read_text().split(f"\n## {title}\n")[1].split("\n## ")[0]


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


@pytest.mark.parametrize("name", ["agent_rl", *(f"agent_rl.{name}" for name in agent_rl._MODULES)])
def test_the_api_page_lists_exactly_what_is_public(name):
    module = importlib.import_module(name)
    cells = re.findall(r"^\| (`.*?) \|", section("api.md", f"`{name}`"), re.MULTILINE)
    listed = dict(re.findall(r"`([\w.]+)(\(.*?\))?`", " ".join(cells)))
    public = [*module.__all__]
    for package in getattr(module, "_BUILT_IN", ()):
        public += [f"{package}.{key}" for key in getattr(module, package).__all__]
    assert sorted(listed) == sorted(public)
    for key, parameters in listed.items():
        if inspect.isfunction(value := operator.attrgetter(key)(module)):
            stated = inspect.signature(eval(f"lambda {parameters[1:-1]}: None")).parameters.values()
            actual = inspect.signature(value).parameters.values()
            assert [*stated] == [parameter.replace(annotation=parameter.empty) for parameter in actual], key


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.name)
def test_examples_import_only_public_names(path):
    page = (ROOT / "docs/api.md").read_text()
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("agent_rl"):
            package = "".join(f"{part}." for part in node.module.split(".")[2:])
            assert all(re.search(rf"`{package}{alias.name}[`(]", page) for alias in node.names)


@pytest.mark.parametrize("name", COMMANDS)
def test_the_commands_page_has_every_flag_and_no_other(name):
    importlib.import_module(f"agent_rl.commands.{name}").define(flags := absl_flags.FlagValues())
    text = section("commands.md", name.title())
    if "policy" in flags:
        text += section("commands.md", "Who acts")
    text = re.sub(rf"agent-rl (?!{name}).*", "", text)  # An example may go on with another command.
    assert set(re.findall(r"--([a-z][\w-]*)(?![\w.-]*\.\w)", text)) == set(flags)
    assert not any("_" in flag for flag in flags)


def commands_with_a_preset():
    blocks = (re.findall(r"```(?:sh|bash)\n(.*?)```", page.read_text(), re.DOTALL) for page in PAGES)
    text = "".join(sum(blocks, [])).replace("\\\n", "")
    return re.findall(r"^agent-rl (?!compare)(\w+ .*--config=\w+(?: .*)?)$", text, re.MULTILINE)


@pytest.mark.parametrize("command", commands_with_a_preset())
def test_every_example_of_a_command_has_a_valid_config(command):
    words, overrides = _split_overrides(shlex.split(command, comments=True))
    (name,) = (word.removeprefix("--config=") for word in words if word.startswith("--config="))
    assert presets.resolve(name, overrides).method


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    assert "@@" not in page.read_text(), "a figure is still to be filled in"
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            titles = re.findall(r"^#+ (.*)", prose(target), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles], (
                name,
                anchor,
            )
