import importlib.util
import io

import pytest

from agent_rl.episode import Action, ToolCall
from agent_rl.errors import UsageError


class _NeedsExtra(pytest.Module):
    def collect(self):
        if not all(map(importlib.util.find_spec, ("lxml", "pypdfium2", "rapidfuzz", "reportlab"))):
            pytest.skip("pip install '.[documents]' in the checkout", allow_module_level=True)
        return super().collect()


def pytest_pycollect_makemodule(module_path, parent):
    return _NeedsExtra.from_parent(parent, path=module_path)


@pytest.fixture
def bubblewrap():
    from agent_rl.envs.documents import sandbox

    try:
        sandbox.require()
    except UsageError as error:
        pytest.skip(str(error))


@pytest.fixture
def start():
    """Opens an episode on the first task of `source`, or on the first generated one."""
    from agent_rl.envs.documents import Documents

    opened = []

    def start(source=None, **kwargs):
        env = Documents(**{"sandbox": "none", **kwargs})
        env.reset((env.read_tasks(source) if source else env.tasks("train"))[0])
        opened.append(env)
        return env

    yield start
    for env in opened:
        env.close()


@pytest.fixture
def call():
    """Makes one call and returns its result."""
    return lambda env, name, **given: env.step(Action(calls=(ToolCall(name, given),))).observation[0]


@pytest.fixture
def follow_expert():
    """Plays to the end, and returns the names of the calls and the last step."""

    def follow(env):
        names = []
        while len(names) < 20:
            action = env.expert()
            names += [call.name for call in action.calls]
            if (step := env.step(action)).done:
                return names, step
        pytest.fail(f"The expert did not submit: {names}")

    return follow


@pytest.fixture
def draw():
    """Makes a PDF with a page for each function, which draws on a canvas."""
    from reportlab.pdfgen.canvas import Canvas

    def draw(*pages, **options):
        output = io.BytesIO()
        canvas = Canvas(output, **options)
        for page in pages:
            page(canvas)
            canvas.showPage()
        canvas.save()
        return output.getvalue()

    return draw


@pytest.fixture
def write_pair():
    from agent_rl.envs.documents import articles

    def write(stem, number=0, level="easy"):
        stem.parent.mkdir(parents=True, exist_ok=True)
        for suffix, data in zip((".pdf", ".xml"), articles.generate(number, level), strict=True):
            stem.with_name(stem.name + suffix).write_bytes(data)

    return write
