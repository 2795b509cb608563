"""Errors that the user can correct, shown as a message without a traceback."""

import errno
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager

# Control characters except line feed, surrogates, and bidirectional overrides.
CONTROL_CHARACTER = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff\u202a-\u202e\u2066-\u2069]")


class UserError(Exception):
    """Its message names the cause and says what to do."""


class NotApplicable(UserError):
    """This method cannot run on this data. A series of runs skips it and continues."""


@contextmanager
def require_extra(extra: str) -> Iterator[None]:
    """Surrounds the imports of an optional dependency."""
    try:
        yield
    except ImportError as error:
        raise UserError(f"{error}. In tea-qa's source directory, run: pip install '.[{extra}]'") from None


def escape_control_characters(text: object) -> str:
    """Make user-supplied text safe to print: a terminal would execute its escape sequences."""
    return CONTROL_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], str(text))


@contextmanager
def exit_on_user_error() -> Iterator[None]:
    try:
        yield
    except UserError as error:
        sys.exit(f"error: {escape_control_characters(error)}")
    except BrokenPipeError:  # As in `tea-qa predict ... | head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except OSError as error:
        advice = " Free some space, then run the same command again." if error.errno == errno.ENOSPC else ""
        sys.exit(f"error: {escape_control_characters(error)}.{advice}")
    except KeyboardInterrupt:
        sys.exit(130)
