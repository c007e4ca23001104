"""Compiled code on disk, shared by all of a user's processes.

An entry is a file named by the hash of its key: a checksum over that name and the payload, then the
payload. No fault here is fatal; at worst the code is built again.
"""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import os
import stat
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from framefuse.runtime import VERSION
from framefuse.runtime.config import config
from framefuse.runtime.errors import warn_once
from framefuse.runtime.logs import log
from framefuse.runtime.stats import bump

# Entries are spread over folders by the first digit of their names. Each has an equal share of the
# size limit, so that keeping to the limit takes a look at only one of them.
_SHARDS = "0123456789abcdef"
_OURS = "?" * 64 + ".ff*"  # entries, and the locks and partial files beside them
_CHECKSUM_BYTES = 32


def get_or_build(key: Sequence[str], build: Callable[[], bytes]) -> bytes:
    """The bytes stored under `key`, which must name all that they depend on.

    On a miss one process builds them, while others that want the same wait for it.
    """
    return get_or_build_many([key], lambda _: [build()])[0]


def get_or_build_many(
    keys: Sequence[Sequence[str]], build: Callable[[Sequence[int]], Sequence[bytes]]
) -> list[bytes]:
    """The same for a batch: `build` gets the positions of the missing keys, all at once."""
    paths = {index: path for index, key in enumerate(keys) if (path := _path_of(key))}
    found: dict[int, bytes] = {}

    def read_the_rest() -> list[int]:
        for index, path in paths.items():
            if index not in found and (payload := _read(path)) is not None:
                found[index] = payload
        return [index for index in range(len(keys)) if index not in found]

    with contextlib.ExitStack() as locks:
        if (missing := read_the_rest()) and missing[0] in paths:
            locks.enter_context(_exclusive(paths[missing[0]]))
            missing = read_the_rest()
        for index, payload in zip(missing, build(missing) if missing else (), strict=True):
            found[index] = payload
            if index in paths:
                _write(paths[index], payload)
    return [found[index] for index in range(len(keys))]


def folder() -> Path:
    if config.cache_dir is not None:
        return Path(config.cache_dir)
    import platformdirs

    return Path(platformdirs.user_cache_dir("framefuse"))


def diagnose() -> str | None:
    """What is wrong with the folder, if anything, and the remedy."""
    if reason := _prepare(folder()):
        return _complaint(reason)
    if not os.access(folder(), os.W_OK):
        return _complaint("it is read-only")
    return None if os.statvfs(folder()).f_bavail else _complaint("the disk is full")


def usage() -> tuple[int, int]:
    """How many entries there are, and their bytes."""
    files = [file for shard in _SHARDS for file in _files(folder() / shard)]
    return sum(path.suffix == ".ff" for _, _, path in files), sum(size for _, size, _ in files)


def clear() -> None:
    """Remove every entry, and nothing else that the folder may hold."""
    for shard in _SHARDS:
        for _, _, path in _files(folder() / shard):
            path.unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            (folder() / shard).rmdir()


def _path_of(key: Sequence[str]) -> Path | None:
    if not config.disk_cache:
        return None
    name = hashlib.sha256(repr((VERSION, *key)).encode()).hexdigest()
    root = folder()
    if reason := _prepare(root) or _prepare(root / name[0]):
        _warn(reason)
        return None
    return root / name[0] / f"{name}.ff"


def _prepare(place: Path) -> str | None:
    """Make a private folder, or say why code must not be kept there."""
    try:
        place.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = place.stat()
    except OSError as error:
        return error.strerror
    if status.st_uid not in (os.geteuid(), 0):
        return "it belongs to another user"
    if status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        return "other users can write to it (`chmod go-w` mends that)"
    return None


def _complaint(reason: str | None) -> str:
    return (
        f"compiled code cannot be kept in {folder()}: {reason}. "
        "Set FRAMEFUSE_CACHE_DIR to a private folder with free space."
    )


def _warn(reason: str | None) -> None:
    warn_once(_complaint(reason), key=("disk cache", folder()))


def _checksum(path: Path, payload: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + payload).digest()


def _read(path: Path) -> bytes | None:
    try:
        content = path.read_bytes()
    except OSError:
        return None
    payload = content[_CHECKSUM_BYTES:]
    if content[:_CHECKSUM_BYTES] != _checksum(path, payload):
        log("cache", "damaged, so ignored: %s", path)
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # eviction goes by this time
    log("cache", "hit: %s", path)
    bump("disk_hits")
    return payload


def _write(path: Path, payload: bytes) -> None:
    partial = path.with_suffix(f".ff-{os.getpid()}-{threading.get_ident()}")
    try:
        with open(partial, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(_checksum(path, payload) + payload)
        os.replace(partial, path)
        log("cache", "stored: %s", path)
        _evict(path.parent)
    except OSError as error:
        _warn(error.strerror)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def _files(shard: Path) -> list[tuple[float, int, Path]]:
    """Time of last use, size and path, the newest first."""
    files = []
    for path in shard.glob(_OURS):
        with contextlib.suppress(FileNotFoundError):
            status = path.stat()
            files.append((status.st_mtime, status.st_size, path))
    return sorted(files, reverse=True)


def _evict(shard: Path) -> None:
    room = (config.cache_megabytes << 20) // len(_SHARDS)
    for _, size, path in _files(shard):
        room -= size
        if room < 0:
            log("cache", "evicted: %s", path)
            path.unlink(missing_ok=True)


@contextlib.contextmanager
def _exclusive(path: Path) -> Iterator[None]:
    """Only spares work, since writes are atomic: so without a lock, or after too long, go on."""
    lock = path.with_suffix(".ff-lock")
    with contextlib.ExitStack() as cleanup:
        with contextlib.suppress(OSError):
            descriptor = os.open(lock, os.O_CREAT | os.O_RDWR, 0o600)
            cleanup.callback(os.close, descriptor)
            deadline = time.monotonic() + config.compile_timeout
            while not _try_lock(descriptor) and time.monotonic() < deadline:
                time.sleep(0.005)
            cleanup.callback(_unlock, lock, descriptor)
        yield


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _unlock(lock: Path, descriptor: int) -> None:
    with contextlib.suppress(OSError):
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # closing is not enough if a fork shares it
        lock.unlink()
