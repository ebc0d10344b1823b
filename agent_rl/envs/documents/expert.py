"""A scripted expert. It sees only its own calls and their results, as a model would."""

import importlib.resources
from collections.abc import Sequence

from agent_rl.envs.documents import converter
from agent_rl.episode import ToolCall


def next_call(history: Sequence[tuple[ToolCall, str]], can_run_scripts: bool) -> ToolCall:
    """The first step of the expert's plan that is not done yet, or that a later call may have undone."""
    first_page = ToolCall("read_page", {"page": 1})
    page = next((result for call, result in history if call == first_page), None)
    if page is None:
        return first_page
    if can_run_scripts:
        script = importlib.resources.files(__package__).joinpath("converter.py").read_text(encoding="utf-8")
        plan = [
            ToolCall("write_file", {"path": "convert.py", "content": script}),
            ToolCall("run_script", {"path": "convert.py"}),
            ToolCall("check"),
        ]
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
