"""Local and remote files behind one set of calls. fsspec is slow to import, so only URLs load it."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any, cast

from lt_modprof.errors import InputError


def is_remote(path: str) -> bool:
    return "://" in path


def _filesystem(url: str) -> tuple[Any, str]:
    import fsspec

    try:
        return cast("tuple[Any, str]", fsspec.core.url_to_fs(url))
    except (ImportError, ValueError) as error:  # an unknown scheme, or one that needs another package
        raise InputError(f"{url}: {error}") from None


def join(folder: str, name: str) -> str:
    return f"{folder.removesuffix('/')}/{name}" if is_remote(folder) else os.path.join(folder, name)


def absolute(path: str) -> str:
    """The same place, also after the working directory has changed."""
    return path if is_remote(path) else os.path.abspath(path)


def shortest(path: str) -> str:
    """For showing: relative to the working directory, if it lies below it."""
    return path.removeprefix(os.getcwd() + os.sep)


def is_folder(path: str) -> bool:
    if not is_remote(path):
        return os.path.isdir(path)
    filesystem, inner = _filesystem(path)
    return bool(filesystem.isdir(inner))


def open_file(path: str) -> IO[bytes]:
    if not is_remote(path):
        return open(path, "rb")
    filesystem, inner = _filesystem(path)
    return cast("IO[bytes]", filesystem.open(inner, "rb"))


def files_under(folder: str) -> list[str]:
    if not is_remote(folder):
        return [os.path.join(parent, name) for parent, _, names in os.walk(folder) for name in names]
    filesystem, inner = _filesystem(folder)
    filesystem.invalidate_cache(inner)
    return [join(folder, path.removeprefix(inner).lstrip("/")) for path in filesystem.find(inner)]


def remove(path: str) -> None:
    if not is_remote(path):
        os.remove(path)
        return
    filesystem, inner = _filesystem(path)
    filesystem.rm(inner)


@contextmanager
def write_whole(path: str) -> Iterator[IO[bytes]]:
    """A file that appears under its name complete, or not at all."""
    if not is_remote(path) and os.path.exists(path) and not os.path.isfile(path):
        with open(path, "wb") as device:  # /dev/stdout or a pipe must not be replaced
            yield device
        return
    if not is_remote(path):
        path = os.path.realpath(path)
    partial = join(os.path.dirname(path), f".{os.urandom(8).hex()}.partial")
    try:
        if is_remote(path):
            filesystem, inner = _filesystem(path)
            filesystem.makedirs(os.path.dirname(inner), exist_ok=True)
            with filesystem.open(_filesystem(partial)[1], "wb") as file:
                yield file
            filesystem.mv(_filesystem(partial)[1], inner)
        else:
            os.makedirs(os.path.dirname(path), exist_ok=True)
            with open(partial, "wb") as file:
                yield file
            os.replace(partial, path)
    except BaseException:
        with suppress(Exception):
            remove(partial)
        raise


def copy(source: str, target: str) -> None:
    with open_file(source) as original, write_whole(target) as duplicate:
        shutil.copyfileobj(original, duplicate, 1 << 20)
