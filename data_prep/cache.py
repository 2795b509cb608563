"""Results of slow computations on text, stored on disk so that none is lost or repeated."""

import hashlib
import json
import sqlite3
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import closing, contextmanager
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

from filelock import FileLock
from tqdm import tqdm

from tea_qa.errors import UserError
from tea_qa.storage import get_cache_directory

BUSY_TIMEOUT_SECONDS = 600

Result = TypeVar("Result")


def get_cache_path(kind: str, name: str) -> Path:
    """A path that is safe for any `name`, and still recognisable."""
    readable = "".join(character if character.isalnum() else "-" for character in name)[:60]
    directory = get_cache_directory() / kind
    directory.mkdir(parents=True, exist_ok=True)
    return directory / f"{readable}-{hashlib.sha256(name.encode()).hexdigest()[:16]}"


class ResultCache:
    """Maps texts to JSON values, in one SQLite file."""

    def __init__(self, kind: str, name: str) -> None:
        self.path = get_cache_path(kind, name).with_suffix(".sqlite")

    def get_or_compute(
        self,
        keys: Iterable[str],
        compute: Callable[[Sequence[str]], Sequence[Any]],
        *,
        batch_size: int,
        description: str,
        concurrency: int = 1,
        notice: str = "",
        is_reusable: Callable[[str, Any], bool] = lambda key, value: True,
    ) -> dict[str, Any]:
        """Compute the missing and non-reusable keys in batches of similar length, and commit each batch."""
        unique_keys = dict.fromkeys(keys)
        results = self._read(unique_keys, is_reusable)
        if len(results) == len(unique_keys):
            return results
        # A second process waits here, then reuses the first one's results. A killed one frees the lock.
        with FileLock(self.path.with_suffix(".lock")):
            results |= self._read((key for key in unique_keys if key not in results), is_reusable)
            missing = sorted((key for key in unique_keys if key not in results), key=len, reverse=True)
            total = sum(map(len, missing))
            summary = f"{len(missing):,} to do ({total:,} characters{notice}), {len(results):,} cached"
            print(f"{description}: {summary}", file=sys.stderr, flush=True)
            batches = (missing[start : start + batch_size] for start in range(0, len(missing), batch_size))
            with tqdm(total=total, unit="char", unit_scale=True, leave=False) as progress:
                for computed in _compute_batches(compute, batches, concurrency):
                    with self._connect() as database:
                        rows = [(key, json.dumps(value)) for key, value in computed.items()]
                        database.executemany("INSERT OR REPLACE INTO results VALUES (?, ?)", rows)
                    results |= computed
                    progress.update(sum(map(len, computed)))
        return results

    def delete_entries_with(self, field: str) -> None:
        with self._connect() as database:
            database.execute("DELETE FROM results WHERE json_extract(value, ?) IS NOT NULL", (f"$.{field}",))

    def _read(self, keys: Iterable[str], is_reusable: Callable[[str, Any], bool]) -> dict[str, Any]:
        with self._connect() as database:
            database.execute("BEGIN")
            query = "SELECT value FROM results WHERE key = ?"
            stored = {key: json.loads(value) for key in keys for (value,) in database.execute(query, (key,))}
        return {key: value for key, value in stored.items() if is_reusable(key, value)}

    @contextmanager
    def _connect(self) -> Iterator[sqlite3.Connection]:
        try:
            with closing(sqlite3.connect(self.path, timeout=BUSY_TIMEOUT_SECONDS)) as database, database:
                database.execute("CREATE TABLE IF NOT EXISTS results (key TEXT PRIMARY KEY, value TEXT)")
                yield database
        except sqlite3.DatabaseError as error:
            raise UserError(
                f"cannot use the cache {self.path}: {error}. Check the disk, or delete the file."
            ) from error


def _compute_batches(
    compute: Callable[[Sequence[str]], Sequence[Any]], batches: Iterator[Sequence[str]], concurrency: int
) -> Iterator[dict[str, Any]]:
    """Yield results as they finish. After an error no batch starts, but the running ones finish."""

    def compute_batch(batch: Sequence[str]) -> dict[str, Any]:
        return dict(zip(batch, compute(batch), strict=True))

    if concurrency == 1:  # A user's translator may need the main thread.
        yield from map(compute_batch, batches)
        return

    def start_batches(count: int) -> set[Future[dict[str, Any]]]:
        return {start_daemon_thread(partial(compute_batch, batch)) for batch in islice(batches, count)}

    running = start_batches(concurrency)
    errors: list[BaseException] = []
    while running:
        done, running = wait(running, return_when=FIRST_COMPLETED)
        errors += filter(None, map(Future.exception, done))
        running |= start_batches(0 if errors else len(done))
        yield {key: value for task in done if not task.exception() for key, value in task.result().items()}
    if errors:
        raise errors[0]


def start_daemon_thread(function: Callable[[], Result]) -> Future[Result]:
    """A daemon thread, unlike a pool's, does not block the exit."""
    future: Future[Result] = Future()

    def set_result() -> None:
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=set_result, daemon=True).start()
    return future
