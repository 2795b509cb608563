"""Timeouts and retries for the requests of online translators."""

import random
import sys
from collections.abc import Callable
from typing import TypeVar

import tenacity

from data_prep.cache import start_daemon_thread
from tea_qa.errors import UserError

MAX_ATTEMPTS = 8
# Doubles each time, up to 60 times this, which outlasts a per-minute quota.
INITIAL_BACKOFF_SECONDS = 1.0
MAX_RETRY_AFTER_SECONDS = 120

Response = TypeVar("Response")


class TransientError(Exception):
    """A failure to retry. The message is printed, so it must hold no API key and none of the user's text."""

    def __init__(self, message: str, retry_after_seconds: float = 0) -> None:
        super().__init__(message)
        self.retry_after_seconds = min(retry_after_seconds, MAX_RETRY_AFTER_SECONDS)


def request_with_retries(service: str, send_request: Callable[[], Response], timeout: float) -> Response:
    def log_retry(state: tenacity.RetryCallState) -> None:
        cause = state.outcome and state.outcome.exception()
        # One write, so that the lines of concurrent requests do not interleave.
        sys.stderr.write(f"{service}: {cause}; retrying in {state.upcoming_sleep:.0f} s\n")

    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception_type(TransientError),
        stop=tenacity.stop_after_attempt(MAX_ATTEMPTS),
        wait=_compute_backoff,
        before_sleep=log_retry,
        reraise=True,
    )
    try:
        return retrying(_call_with_timeout, send_request, timeout)
    except TransientError as error:
        raise UserError(
            f"{service} failed {MAX_ATTEMPTS} times in a row: {error}. "
            "What was translated is saved; run the same command later to resume."
        ) from None


def _compute_backoff(state: tenacity.RetryCallState) -> float:
    """Jitter keeps concurrent requests from retrying at the same moment."""
    backoff = INITIAL_BACKOFF_SECONDS * (min(2 ** (state.attempt_number - 1), 60) + random.random())
    return max(backoff, getattr(state.outcome and state.outcome.exception(), "retry_after_seconds", 0))


def _call_with_timeout(send_request: Callable[[], Response], timeout: float) -> Response:
    """A client's own timeout, if it has one, applies to each read and not to the whole request."""
    try:
        return start_daemon_thread(send_request).result(timeout)
    except TimeoutError:
        raise TransientError(f"no response within {timeout:g} s") from None
