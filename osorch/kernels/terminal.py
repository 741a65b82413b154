"""Applies the control characters in a stream's text, so that a progress bar keeps its last state.

Carriage returns and backspaces act as in JupyterLab. Cursor-up and erase-line sequences, which
nested progress bars need, act as in a terminal. Other escape sequences stay in the text.
"""

import re

EDITABLE_CHARACTERS = 1 << 14
"""The cursor reaches back at least this far. The bound keeps the cost linear in the text."""
_CONTROL = re.compile(r"(\r(?!\n)|\x08+|\x1b\[\d{0,4}A|\x1b\[[02]?K)")
_INCOMPLETE_SEQUENCE = re.compile(r"(\r|\x1b(\[\d{0,4})?)\Z")
_MAX_INCOMPLETE_LENGTH = len("\x1b[9999")


class TerminalBuffer:
    """The end of one stream, where later control characters can still change the text."""

    def __init__(self) -> None:
        self._above: list[str] = []
        """Chunks of whole lines before the cursor's line."""
        self._above_length = 0
        self._line = ""
        self._column = 0
        self._below: list[str] = []
        """The lines after the cursor's line, in reverse order."""
        self._incomplete_sequence = ""

    def write_text(self, text: str) -> str:
        """Apply `text`, and return the start of the buffer if that is no longer editable."""
        size = EDITABLE_CHARACTERS
        chunks = (text[start : start + size] for start in range(0, len(text), size))
        return "".join(map(self._write_chunk, chunks))

    def _write_chunk(self, text: str) -> str:
        text, self._incomplete_sequence = self._incomplete_sequence + text, ""
        if match := _INCOMPLETE_SEQUENCE.search(text, max(0, len(text) - _MAX_INCOMPLETE_LENGTH)):
            text, self._incomplete_sequence = text[: match.start()], match[0]
        if "\r" in text or "\b" in text or "\x1b" in text:
            for index, token in enumerate(_CONTROL.split(text)):
                if index % 2:
                    self._apply_control(token)
                elif token:
                    self._write_plain_text(token)
        else:
            self._write_plain_text(text)
        return self._release_overflow()

    def get_text(self) -> str:
        lines = "\n".join([self._line, *reversed(self._below)])
        return "".join([*self._above, lines, self._incomplete_sequence.strip("\r")])

    def _write_plain_text(self, text: str) -> None:
        *lines, last_line = text.split("\n", len(self._below) + 1)
        for line in lines:
            self._overwrite_line(line.removesuffix("\r"))
            self._append_above(self._line + ("\r\n" if line.endswith("\r") else "\n"))
            self._line, self._column = self._below.pop() if self._below else "", 0
        if end := last_line.rfind("\n") + 1:  # These lines are new, so they overwrite nothing.
            self._append_above(last_line[:end])
        self._overwrite_line(last_line[end:])

    def _append_above(self, chunk: str) -> None:
        self._above.append(chunk)
        self._above_length += len(chunk)

    def _overwrite_line(self, text: str) -> None:
        if text:
            start, self._column = self._column, self._column + len(text)
            self._line = self._line[:start].ljust(start) + text + self._line[self._column :]

    def _apply_control(self, control: str) -> None:
        if control == "\r":
            self._column = 0
        elif control[0] == "\b":
            end, self._column = self._column, max(0, self._column - len(control))
            self._line = self._line[: self._column] + self._line[end:]
        elif control[-1] == "K":
            self._line = "" if "2" in control else self._line[: self._column]
        else:
            self._move_up(int(control[2:-1] or 1) or 1)

    def _move_up(self, line_count: int) -> None:
        while line_count and self._above:
            chunk = self._above.pop()
            start = chunk.rfind("\n", 0, -1) + 1
            if start:
                self._above.append(chunk[:start])
            self._above_length -= len(chunk) - start
            self._below.append(self._line)
            self._line = chunk[start:-1].removesuffix("\r")
            line_count -= 1

    def _release_overflow(self) -> str:
        excess = self._above_length + len(self._line) - EDITABLE_CHARACTERS
        if excess <= EDITABLE_CHARACTERS:
            return ""
        above, line_excess = "".join(self._above), max(0, excess - self._above_length)
        released, retained = above[:excess] + self._line[:line_excess], above[excess:]
        self._above, self._above_length = [retained] if retained else [], len(retained)
        self._line, self._column = self._line[line_excess:], max(0, self._column - line_excess)
        return released


def render_text(text: str) -> str:
    """Return `text` with its control characters applied."""
    buffer = TerminalBuffer()
    return buffer.write_text(text) + buffer.get_text()
