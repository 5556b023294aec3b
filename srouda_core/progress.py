"""How the core reports on long work without printing."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from datetime import timedelta

Advance = Callable[[int], None]


class Progress:
    """Writes to the logger `srouda`; the command line overrides it to draw."""

    losses: Mapping[str, float] = {}  # the latest of the running task

    def task(self, name: str, total: int, done: int = 0) -> AbstractContextManager[Advance]:
        return nullcontext(lambda _amount: None)

    def each[Item](self, name: str, items: Iterable[Item], total: int) -> Iterator[Item]:
        with self.task(name, total) as advance:
            for item in items:
                yield item
                advance(1)

    def note(self, text: str, level: int = logging.WARNING) -> None:
        """Something that the user should know."""
        logging.getLogger("srouda").log(level, text)


class OnceEach(Progress):
    """Passes all on, except a note that was given before."""

    def __init__(self, inner: Progress) -> None:
        self.inner, self.given = inner, set[str]()

    def task(self, name: str, total: int, done: int = 0) -> AbstractContextManager[Advance]:
        return self.inner.task(name, total, done)

    def note(self, text: str, level: int = logging.WARNING) -> None:
        if text not in self.given:
            self.given.add(text)
            self.inner.note(text, level)


LOGGED = Progress()


def clock(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds))).removeprefix("0:")
