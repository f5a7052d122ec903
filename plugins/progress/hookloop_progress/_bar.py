"""A bar on the terminal's last line, which steps aside for whatever else is written.

rich draws it. Its `Live` is not used: that rewraps what users print, sends their stdout to stderr,
and hides the cursor, which a killed process cannot show again.
"""

import logging
import os
import sys
import threading
from collections.abc import Iterable
from typing import Any, Self, TextIO

from rich.cells import cell_len
from rich.console import Console
from rich.control import Control
from rich.progress_bar import ProgressBar
from rich.segment import ControlType, Segments
from rich.table import Table
from rich.text import Text

from . import _words

_ERASE = Control(ControlType.CARRIAGE_RETURN, (ControlType.ERASE_IN_LINE, 2))
_WIDTH = 20


class Bar:
    def __init__(self, console: Console) -> None:
        self._console = console
        self._line: Segments | None = None
        self._drawn = self._mid_line = False
        self._lock = threading.RLock()
        self._pid = os.getpid()
        self._streams = {
            name: _Stream(getattr(sys, name), self) for name in ("stdout", "stderr") if _is_tty(name)
        }
        for name, stream in self._streams.items():
            setattr(sys, name, stream)
            _redirect_handlers(stream.inner, stream)

    @classmethod
    def on_terminal(cls) -> Self | None:
        console = Console(file=sys.stderr)
        return cls(console) if _is_tty("stderr") and console.is_interactive else None

    def show(self, title: str, complete: float | None, details: list[str]) -> None:
        room = self._console.width - 1  # some terminals wrap as soon as the last column is filled
        cells: list[Any] = [Text(_words.printable(title), style="bold")]
        cells.append(Text("length unknown" if complete is None else f"{_words.percent(complete):>6}"))
        used = sum(cell_len(cell.plain) + 2 for cell in cells) - 2
        if complete is not None and (width := min(_WIDTH, (room - used) // 4)) >= 4:
            cells.insert(1, ProgressBar(1, complete, width))
            used += width + 2
        for detail in map(_words.printable, details):
            if (used := used + cell_len(detail) + 2) > room:
                break
            cells.append(Text(detail))
        line = Table.grid(padding=(0, 2))
        for cell in cells:
            line.add_column(no_wrap=True, width=getattr(cell, "width", None))
        line.add_row(*cells)
        options = self._console.options.update_width(max(room, 1))
        with self._lock:
            self._line = Segments(self._console.render_lines(line, options, pad=False)[0])
            self._draw()

    def close(self) -> None:
        with self._lock:
            self._erase()
            self._line = None
        for name, stream in self._streams.items():
            if getattr(sys, name) is stream:
                setattr(sys, name, stream.inner)
            _redirect_handlers(stream, stream.inner)

    def write(self, stream: TextIO, text: str) -> int:
        if os.getpid() != self._pid:  # a loader's worker, whose copy of the lock may be held forever
            if not self._mid_line:
                stream.write(str(_ERASE))
            self._mid_line = not text.endswith("\n")
            return stream.write(text)
        with self._lock:
            self._erase()
            written = stream.write(text)
            stream.flush()
            if text:
                self._mid_line = not text.endswith("\n")
            self._draw()
            return written

    def _draw(self) -> None:
        if self._line is None or self._mid_line:
            return
        with self._console:  # one write, so that nothing flickers
            self._console.control(_ERASE)
            self._console.print(self._line)
        self._drawn = True

    def _erase(self) -> None:
        if self._drawn:
            self._drawn = False
            self._console.control(_ERASE)


class _Stream:
    """Stands in for stdout or stderr."""

    def __init__(self, inner: TextIO, bar: Bar) -> None:
        self.inner, self._bar = inner, bar

    def write(self, text: str) -> int:
        return self._bar.write(self.inner, text)

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.inner, name)


def _is_tty(name: str) -> bool:
    isatty = getattr(getattr(sys, name), "isatty", None)
    return isatty is not None and bool(isatty())


def _redirect_handlers(old: Any, new: Any) -> None:
    """Point the logging handlers that write to `old` at `new`, since they keep the stream they were given."""
    for logger in [logging.root, *logging.root.manager.loggerDict.values()]:
        for handler in getattr(logger, "handlers", ()):
            if isinstance(handler, logging.StreamHandler) and vars(handler).get("stream") is old:
                handler.setStream(new)
