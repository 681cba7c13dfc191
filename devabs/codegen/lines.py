"""An indenting line buffer."""

import contextlib
from collections.abc import Iterable, Iterator


class Lines:
    def __init__(self) -> None:
        self._lines: list[str] = []
        self._depth = 0

    def add(self, *code: str) -> None:
        """Append statements. String literals in them must not span lines."""
        for statement in code:
            self._lines += ["    " * self._depth + line for line in statement.split("\n") if line]

    def comment(self, text: str) -> None:
        """Append a comment. Whatever the text holds, it stays on that line."""
        self.add("# " + "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text))

    @contextlib.contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.add(header)
        self._depth += 1
        start = len(self._lines)
        yield
        if len(self._lines) == start:
            self.add("pass")
        self._depth -= 1

    def unpack(self, names: Iterable[str], value: str) -> None:
        if targets := listed(names):
            self.add(f"{targets} = {value}")

    def __str__(self) -> str:
        return "\n".join(self._lines) + "\n"


def listed(items: Iterable[str]) -> str:
    """Return items as the inside of a tuple."""
    values = list(items)
    return f"{values[0]}," if len(values) == 1 else ", ".join(values)
