"""The `documents` environment."""

import itertools
import pathlib

from agent_rl.envs.documents import articles, checks, expert, jats, pdf, scoring, tools
from agent_rl.envs.documents import pairs as pair_tasks
from agent_rl.envs.documents import sandbox as scripts
from agent_rl.envs.documents.workspace import Workspace
from agent_rl.envs.protocol import Start, Step
from agent_rl.episode import Action, Task, ToolCall
from agent_rl.errors import UsageError, unknown

MAX_PAGE_CHARACTERS = 20_000

_ARTICLE = "article.xml"
_SANDBOXES = ("bubblewrap", "none")


class Documents:
    """Convert a PDF to JATS XML with tools. Completion is the score of the submitted article.

    Args:
        level: `standard`, or `easy` for tiny generated articles and three tools, none of which runs code.
        pairs: A folder of PDF and XML pairs to split into tasks. Without it, articles are generated.
        dtd: A JATS DTD or its folder. `check` then reports validity too.
        output: A folder in which to save submitted articles.
        sandbox: `bubblewrap`, or `none` to run the agent's scripts unconfined.
        script_seconds: How long one script may run.
        pass_score: The score from which an episode is a success.
    """

    def __init__(
        self,
        level: str = "standard",
        pairs: str | None = None,
        dtd: str | None = None,
        output: str | None = None,
        sandbox: str = "bubblewrap",
        script_seconds: float = 20,
        pass_score: float = 0.9,
    ) -> None:
        if level not in tools.PROMPTS:
            raise unknown("documents level", str(level), tools.PROMPTS)
        if sandbox not in _SANDBOXES:
            raise unknown("sandbox", str(sandbox), _SANDBOXES)
        if not isinstance(script_seconds, int | float) or not script_seconds > 0:
            raise UsageError(f"script_seconds must be a positive number, not {script_seconds!r}.")
        if not isinstance(pass_score, int | float) or not 0 < pass_score <= 1:
            raise UsageError(f"pass_score must be above 0 and at most 1, not {pass_score!r}.")
        self._level, self._script_seconds, self._pass_score = level, script_seconds, pass_score
        self._pairs = pathlib.Path(pairs).expanduser() if pairs else None
        self._output = pathlib.Path(output).expanduser() if output else None
        self._dtd = checks.find_dtd(dtd) if dtd else None
        self._runs_scripts = "run_script" in tools.names(level)
        self._confined = self._runs_scripts and sandbox != "none"
        if self._confined:
            scripts.require()

    def tasks(self, split: str) -> list[Task]:
        """Generated articles, or a stable share of `pairs`: 80% train, 10% validation and 10% test."""
        if split not in articles.SPLITS:
            raise unknown("split", split, articles.SPLITS)
        if not self._pairs:
            return [
                Task(f"{self._level}-{n}", {"article": n}, family=f"layout-{articles.layout_of(n)}")
                for n in articles.SPLITS[split]
            ]
        tasks = [task for task in self._read_folder(self._pairs) if task.data["split"] == split]
        if not tasks:
            raise UsageError(
                f"No pair in {self._pairs} falls in the {split} split. Add pairs, or give the folder as "
                "the tasks to use all of it."
            )
        return tasks

    def read_tasks(self, path: str | pathlib.Path) -> list[Task]:
        """All the pairs in a folder, or one PDF to convert with no ground truth."""
        path = pathlib.Path(path).expanduser()
        if path.is_dir():
            return self._read_folder(path)
        if not path.exists():
            raise UsageError(f"{path} does not exist. Name a folder of PDF and XML pairs, or one PDF.")
        task = pair_tasks.single(path)
        if not self._output:
            raise UsageError(f"Say where to save the XML for {path.name}: set env.kwargs.output to a folder.")
        self._destination(task)
        return [task]

    def _read_folder(self, folder: pathlib.Path) -> list[Task]:
        tasks = pair_tasks.in_folder(folder)
        for task in tasks:
            self._check_hidden(task)
        return tasks

    def _check_hidden(self, task: Task) -> None:
        if self._confined and scripts.exposes(pathlib.Path(task.data["xml"])):
            raise UsageError(f"Scripts could read the answer {task.data['xml']} in a lib folder. Move it.")

    def reset(self, task: Task) -> Start:
        self.close()
        self._task = task
        self._history: list[tuple[ToolCall, str]] = []
        self._truth: bytes | None = None
        self._expert_helped = False
        if "article" in task.data:
            document, self._truth = articles.generate(task.data["article"], self._level)
        elif "pdf" in task.data:
            document = pdf.read_bytes(task.data["pdf"])
            if "xml" in task.data:
                self._check_hidden(task)
                self._truth = jats.read_bytes(task.data["xml"])
        else:
            raise UsageError(
                f"The task {task.id!r} names no PDF. Give a folder of pairs, or one PDF, as the tasks."
            )
        self._pages = pdf.read_pages(document)
        self._workspace = Workspace()
        (self._workspace.root / "article.pdf").write_bytes(document)
        (self._workspace.root / "pages.txt").write_bytes("\n".join(self._pages).encode())
        return Start([{"role": "user", "content": tools.PROMPTS[self._level]}], tools.schemas(self._level))

    def step(self, action: Action) -> Step:
        if not action.calls:
            return Step(f"Error: call a tool: {', '.join(tools.names(self._level))}")
        results: list[str] = []
        for call in action.calls:
            problem = tools.problem_with(call, self._level)
            try:
                if not problem and call.name == "submit":
                    submitted = self._workspace.read(_ARTICLE)
                    break
                result = f"Error: {problem}" if problem else getattr(self, f"_{call.name}")(**call.arguments)
            except OSError as error:
                result = f"Error: {call.arguments.get('path', _ARTICLE)[:80]}: {error.strerror}"
            except UnicodeError:
                result = "Error: the text is not valid UTF-8"
            results.append(result)
            self._history.append((call, result))
        else:
            return Step(results)
        late = ["Error: not run, as it came after submit"] * (len(action.calls) - len(results) - 1)
        completion, success, metrics = self._grade(submitted)
        results += [f"Saved to {self._save(submitted)}" if self._output else "Submitted.", *late]
        return Step(results, done=True, completion=completion, success=success, metrics=metrics)

    def expert(self) -> Action:
        self._expert_helped = True
        return Action(calls=(expert.next_call(self._history, self._runs_scripts),))

    def close(self) -> None:
        if hasattr(self, "_workspace"):
            self._workspace.close()

    def _read_page(self, page: int) -> str:
        if not 1 <= page <= len(self._pages):
            return f"Error: no such page; the pages are 1 to {len(self._pages)}"
        text = self._pages[page - 1]
        return (
            text
            if len(text) <= MAX_PAGE_CHARACTERS
            else f"{text[:MAX_PAGE_CHARACTERS]}\n[cut; see pages.txt]"
        )

    def _write_file(self, path: str, content: str) -> str:
        self._workspace.write(path, content.encode())
        return "Written."

    def _edit_file(self, path: str, old: str, new: str) -> str:
        text = self._workspace.read(path).decode()
        if not old or old not in text:
            return f"Error: {path}: the text to replace was not found; it must match exactly"
        if text.count(old) > 1:
            return f"Error: {path}: the text to replace occurs {text.count(old)} times; include more context"
        if old == new:
            return "Error: old and new are the same"
        self._workspace.write(path, text.replace(old, new).encode())
        return "Edited."

    def _run_script(self, path: str) -> str:
        self._workspace.read(path)  # Fails as the other file tools do.
        script = self._workspace.locate(path).relative_to(self._workspace.root)
        return scripts.run(self._workspace, f"./{script}", self._script_seconds, self._confined)

    def _check(self) -> str:
        return checks.check(self._workspace.read(_ARTICLE), self._pages, self._dtd).text

    def _grade(self, submitted: bytes) -> tuple[float, bool, dict[str, float]]:
        """Completion, success and metrics. With no ground truth, the check is all there is to go by."""
        report = checks.check(submitted, self._pages, dtd=None)
        metrics = {"coverage": report.coverage, "check_passed": float(report.passed)}
        if self._truth is None:
            return report.coverage, report.passed, metrics
        scores = scoring.score(submitted, self._truth)
        _, wanted = scoring.read_truth(self._truth)
        metrics |= {f"f1_{field}": scores[field] for field in wanted if wanted[field]}
        return scores["score"], scores["score"] >= self._pass_score, {"score": scores["score"], **metrics}

    def _destination(self, task: Task) -> pathlib.Path:
        assert self._output
        names = [name for name in f"{task.id}.xml".split("/") if name != ".."]  # An id may be any text.
        path = self._output.joinpath(*names)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UsageError(f"Cannot save to {path}: {error.strerror}. Choose another output.") from error
        return path

    def _save(self, submitted: bytes) -> pathlib.Path:
        """Never overwrites: the file there may be a sibling's work or the user's own."""
        first = self._destination(self._task)
        # The check before a run plays the expert too, and its work must not pass for the model's.
        path = first = first.with_suffix(".expert.xml") if self._expert_helped else first
        for attempt in itertools.count(2):
            try:
                with path.open("xb") as file:
                    file.write(submitted)
                break
            except FileExistsError:
                if path.is_file() and path.read_bytes() == submitted:
                    break
                path = first.with_stem(f"{first.stem}-{attempt}")
        return path
