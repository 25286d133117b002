"""Shows the demo's texts as they grow."""

import shutil
import sys
import unicodedata
from collections.abc import Callable


def escape(text: str) -> str:
    """Spell out control characters, so that a model cannot send commands to the terminal."""
    return "".join(repr(c)[1:-1] if unicodedata.category(c) == "Cc" else c for c in text)


def tail(text: str, columns: int) -> str:
    """As much of the text's end as fits."""
    for start in reversed(range(len(text))):
        columns -= 2 if unicodedata.east_asian_width(text[start]) in "WF" else 1
        if columns < 0:
            return text[start + 1 :]
    return text


class Screen:
    """Prints each text when it ends. On a terminal, each unfinished one grows in a row below."""

    def __init__(self, prompts: list[list[int]], decode: Callable[[list[int]], str]) -> None:
        self.tokens, self.decode = [list(prompt) for prompt in prompts], decode
        self.rows: dict[int, str] = {}
        self.height = 0

    def show(self, number: int, token: int | None) -> None:
        """None ends the text."""
        if token is not None:
            self.tokens[number].append(token)
        # All tokens at once, because one character may span several.
        label, text = f"[{number + 1}] ", escape(self.decode(self.tokens[number]))
        columns, lines = shutil.get_terminal_size()
        frame = f"\x1b[{self.height}A\r\x1b[J" if self.height else ""  # erase the last frame
        if token is None:
            self.rows.pop(number, None)
            frame += f"{label}{text}\n\n"
        else:
            whole_characters = text.rstrip("\N{REPLACEMENT CHARACTER}")
            self.rows[number] = label + tail(whole_characters, columns - len(label))
        if sys.stdout.isatty():
            rows = [*self.rows.values()][: lines - 1]  # what scrolls away cannot be erased
            self.height = len(rows)
            # With the terminal's own wrapping off, a misjudged width cannot add a row.
            frame += "\x1b[?7l" + "".join(f"{row}\n" for row in rows) + "\x1b[?7h"
        print(frame, end="", flush=True)
