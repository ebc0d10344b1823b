"""What the agent is told: the prompt and the tools of each level."""

from agent_rl.episode import Tool, ToolCall

PROMPTS = {
    "easy": "Convert the PDF to JATS in article.xml.",
    "standard": """\
Convert the scientific article in article.pdf to JATS XML. Write it to article.xml, check it, and submit. \
Work that is not submitted scores 0.

Mark up the title (front/article-meta/title-group/article-title), authors (contrib), affiliations (aff), \
abstract, keywords (kwd), sections (body/sec with title and p), figures and tables (fig and table-wrap, with \
caption) and references (back/ref-list/ref/mixed-citation). Keep the wording. Leave out running heads and \
page numbers.

pages.txt holds all pages as read_page shows them: a line "Page N/M", then a line for each block, \
"[x,y size] text". After the size, b is bold and i italic. A tab is a wide gap and ^{...} a superscript.""",
}

_TOOLS: dict[str, tuple[str, dict[str, type]]] = {
    "read_page": ("Show a page of the PDF with layout hints. The first is 1.", {"page": int}),
    "write_file": ("Create or overwrite a file.", {"path": str, "content": str}),
    "edit_file": (
        "Replace the one occurrence of old in a file with new.",
        {"path": str, "old": str, "new": str},
    ),
    "run_script": ("Run a Python file, with no network, threads or subprocesses.", {"path": str}),
    "check": ("Check article.xml: well-formedness, structure and coverage of the PDF's text.", {}),
    "submit": ("Hand in article.xml and finish.", {}),
}
# Every token costs a small model on a CPU, and these names speak for themselves.
_EASY = {"read_page": "Read.", "write_file": "Write.", "submit": "Finish."}
_JSON_TYPES = {int: "integer", str: "string"}


def names(level: str) -> list[str]:
    return list(_EASY if level == "easy" else _TOOLS)


def schemas(level: str) -> list[Tool]:
    tools = []
    for name in names(level):
        description, parameters = _TOOLS[name]
        properties = {key: {"type": _JSON_TYPES[kind]} for key, kind in parameters.items()}
        function = {
            "name": name,
            "description": _EASY[name] if level == "easy" else description,
            "parameters": {"type": "object", "properties": properties, "required": list(parameters)},
        }
        tools.append({"type": "function", "function": function})
    return tools


def problem_with(call: ToolCall, level: str) -> str | None:
    """Why the call cannot be made, if it cannot."""
    if call.error:
        return f"malformed call: {call.error}"
    if call.name not in names(level):
        return f"unknown tool {call.name[:40]!r}; use {', '.join(names(level))}"
    parameters = _TOOLS[call.name][1]
    if {key: type(value) for key, value in call.arguments.items()} != parameters:
        fields = ", ".join(f"{key}: {kind.__name__}" for key, kind in parameters.items())
        return f"expected {call.name}({fields})"
    return None
