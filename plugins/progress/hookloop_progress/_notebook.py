"""A bar in a notebook's cell: one output that is updated in place, and needs no widget extension."""

import html
import sys
import uuid
from typing import Any, Self

from . import _words


class NotebookBar:
    def __init__(self, publisher: Any) -> None:
        self._publisher, self._id, self._shown = publisher, uuid.uuid4().hex, False

    @classmethod
    def in_kernel(cls) -> Self | None:
        """A bar if this is a notebook's kernel, and else None. IPython on a terminal has no kernel."""
        shell = sys.modules["IPython"].get_ipython() if sys.modules.get("IPython") else None
        return cls(shell.display_pub) if getattr(shell, "kernel", None) and shell else None

    def show(self, title: str, complete: float | None, details: list[str]) -> None:
        share = "length unknown" if complete is None else _words.percent(complete)
        title, text = _words.printable(title), "  ".join(map(_words.printable, [share, *details]))
        value = "" if complete is None else f' value="{complete:.4f}"'
        # Notebooks typeset what stands between dollar signs, but not inside <pre>.
        page = (
            f'<pre style="white-space: pre-wrap"><b>{html.escape(title)}</b>  '
            f"<progress{value}></progress>  {html.escape(text)}</pre>"
        )
        forms = {"text/html": page, "text/plain": f"{title}  {text}"}
        self._publisher.publish(forms, transient={"display_id": self._id}, update=self._shown)
        self._shown = True
