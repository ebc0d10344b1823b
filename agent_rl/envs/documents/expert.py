"""A scripted expert. It sees only its own calls and their results, as a model would."""

import importlib.resources
import itertools
from collections.abc import Sequence

from agent_rl.envs.documents import converter
from agent_rl.episode import ToolCall

_SCRIPT = importlib.resources.files(__package__).joinpath("converter.py").read_text(encoding="utf-8")
_WRITE_SCRIPT = ToolCall("write_file", {"path": "convert.py", "content": _SCRIPT})
_RUN_SCRIPT = ToolCall("run_script", {"path": "convert.py"})


def _script_failed(history: Sequence[tuple[ToolCall, str]]) -> bool:
    return any(
        (before, call) == (_WRITE_SCRIPT, _RUN_SCRIPT) and result != "Exit code 0"
        for (before, _), (call, result) in itertools.pairwise(history)
    )


def next_call(history: Sequence[tuple[ToolCall, str]], can_run_scripts: bool) -> ToolCall:
    """The first step of the expert's plan that is not done yet, or that a later call may have undone."""
    first_page = ToolCall("read_page", {"page": 1})
    page = next((result for call, result in history if call == first_page), None)
    if page is None:
        return first_page
    # A teacher must not repeat a failed call, so it does the script's work itself if the script fails.
    if can_run_scripts and not _script_failed(history):
        plan = [_WRITE_SCRIPT, _RUN_SCRIPT, ToolCall("check")]
    else:
        pages = []
        for number in range(1, int(page.partition("\n")[0].partition("/")[2]) + 1):
            read = ToolCall("read_page", {"page": number})
            pages += [result for call, result in history if call == read][:1]
            if len(pages) < number:
                return read
        plan = [
            ToolCall("write_file", {"path": "article.xml", "content": converter.convert("\n".join(pages))})
        ]
    done = 0
    for call, _ in history:
        if done < len(plan) and call == plan[done]:
            done += 1
        elif call.name in ("write_file", "edit_file", "run_script"):
            done = int(call == plan[0])
    return plan[done] if done < len(plan) else ToolCall("submit")
