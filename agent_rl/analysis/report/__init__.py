"""One self-contained HTML page about runs."""

from agent_rl.analysis.report.page import write_report

__all__ = ["write_report"]
