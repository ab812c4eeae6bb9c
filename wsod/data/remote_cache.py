"""A size-limited cache, on this node's disk, of reads from remote storage.

Keys identify their content, so no entry is ever stale. The oldest entries are evicted first.
"""

import os
import shutil
import sqlite3
import threading
from collections.abc import Callable
from contextlib import suppress

from platformdirs import user_cache_path

PAGE_BYTES = 2**14
_thread_state = threading.local()


def _get_connection() -> sqlite3.Connection:
    if not hasattr(_thread_state, "connection"):
        file = user_cache_path("wsod", ensure_exists=True) / "remote.db"
        _thread_state.connection = connection = sqlite3.connect(
            file, timeout=1, isolation_level=None
        )
        available_bytes = shutil.disk_usage(file.parent).free / 2 + file.stat().st_size
        max_bytes = min(1e9 * float(os.environ.get("WSOD_CACHE_GB", 20)), available_bytes)
        connection.executescript(
            f"PRAGMA max_page_count={max(int(max_bytes / PAGE_BYTES), 8)}; "
            f"PRAGMA page_size={PAGE_BYTES};"
            "PRAGMA synchronous=NORMAL; PRAGMA journal_mode=WAL;"
            "CREATE TABLE IF NOT EXISTS kept (key TEXT UNIQUE, content BLOB)"
        )
    return _thread_state.connection


def fetch_cached(key: str, fetch: Callable[[], bytes]) -> bytes:
    """Return the content for ``key``, calling ``fetch`` on a miss. Cache errors are ignored."""
    with suppress(sqlite3.Error, OSError):
        for (content,) in _get_connection().execute("SELECT content FROM kept WHERE key=?", [key]):
            return content
    content = fetch()
    with suppress(sqlite3.Error, OSError):
        try:
            _get_connection().execute("INSERT OR IGNORE INTO kept VALUES (?,?)", [key, content])
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode == sqlite3.SQLITE_FULL:
                _get_connection().execute(
                    "DELETE FROM kept WHERE rowid IN "
                    "(SELECT rowid FROM kept ORDER BY rowid LIMIT 64)"
                )
    return content
