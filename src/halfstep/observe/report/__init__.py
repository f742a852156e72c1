"""One self-contained page that shows a run, or several overlaid."""

from halfstep.observe.report.page import FILE, write_report

__all__ = ["FILE", "write_report"]
