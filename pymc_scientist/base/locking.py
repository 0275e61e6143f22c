"""One writer at a time, also on file systems that have no locks."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import filelock


@contextmanager
def locked(path: str | os.PathLike[str], timeout: float) -> Iterator[None]:
    """Hold the lock file ``path``. Raises ``filelock.Timeout`` after ``timeout`` seconds.

    Where the system has no locks, as on some clusters, the existence of ``path.held`` is the
    lock. The error's ``lock_file`` names the file in the way.
    """
    lock: filelock.BaseFileLock = filelock.FileLock(path, timeout=timeout)
    try:
        lock.acquire()
    except NotImplementedError:
        lock = filelock.SoftFileLock(f"{path}.held", timeout=timeout)
        lock.acquire()
    try:
        yield
    finally:
        lock.release()
