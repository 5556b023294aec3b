"""How the core reports on long work without printing."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

Advance = Callable[[int], None]


class Progress:
    """Ignores everything; the command line overrides it to draw."""

    @contextmanager
    def task(self, name: str, total: int, done: int = 0) -> Iterator[Advance]:
        yield lambda _amount: None

    def note(self, text: str) -> None:
        """Something that the user should know."""


SILENT = Progress()
