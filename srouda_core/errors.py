"""The errors that reach users as a message rather than a traceback."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches


class UserError(ValueError):
    """A mistake of the user's. The message names the file or key, and the fix."""


class DivergedError(RuntimeError):
    """Training produced a number that is not finite."""


@contextmanager
def plain_os_errors() -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        where = f"{error.filename}: " if error.filename else ""
        raise UserError(
            f"{where}{error.strerror or error}. Check the path, its permissions and the free space."
        ) from error


def suggestion(word: str, known: Iterable[str]) -> str:
    choices = list(known)
    nearest = get_close_matches(word.lower(), choices, n=1)
    return f"Did you mean '{nearest[0]}'?" if nearest else f"Choose from: {', '.join(choices)}."
