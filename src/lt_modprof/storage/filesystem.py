"""Local and remote files behind one set of calls. fsspec is slow to import, so only URLs load it."""

import io
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any, cast

from lt_modprof.errors import InputError
from lt_modprof.redaction import remember_secrets, without_secrets


def is_remote(path: str) -> bool:
    return "://" in path


def _filesystem(url: str) -> tuple[Any, str]:
    import fsspec

    remember_secrets(url)
    try:
        filesystem, inner = fsspec.core.url_to_fs(url)
    except (ImportError, ValueError) as error:  # an unknown scheme, or one that needs another package
        raise InputError(f"{url}: {error}") from None
    # Another process writes there. The user's own code shares this cache, so spare its other listings.
    for listed in [inner, *(path for path in list(filesystem.dircache) if path.startswith(f"{inner}/"))]:
        filesystem.invalidate_cache(listed)
    return filesystem, inner


def import_backend(path: str) -> None:
    """It does not connect. A scheme that cannot be served is left for the first use to tell."""
    if is_remote(path):
        import fsspec

        fsspec.core.url_to_fs(os.sep)  # for what that imports itself
        with suppress(ImportError, ValueError):
            fsspec.get_filesystem_class(path.partition("://")[0].rpartition("::")[2])


def join(folder: str, name: str) -> str:
    return f"{folder.removesuffix('/')}/{name}" if is_remote(folder) else os.path.join(folder, name)


def absolute(path: str) -> str:
    """The same place, also after the working directory has changed."""
    remember_secrets(path)
    return path if is_remote(path) else os.path.abspath(path)


def canonical(path: str) -> str:
    """The same text for any two ways to name one file."""
    if (local := local_path(path)) is not None:
        return os.path.realpath(local)
    filesystem, inner = _filesystem(path)
    return str(filesystem.unstrip_protocol(inner))


def is_stream(local: str) -> bool:
    """A device, a pipe or an open descriptor, which must not be replaced."""
    is_descriptor = os.path.abspath(local).startswith(("/dev/stdout", "/dev/stderr", "/dev/fd/", "/proc/"))
    return is_descriptor or (os.path.exists(local) and not os.path.isfile(local))


def shortest(path: str) -> str:
    """For showing: relative to the working directory if it lies below it, and without secrets."""
    return without_secrets(path.removeprefix(os.getcwd() + os.sep))


def shown_name(path: str) -> str:
    """The last part of a path. A secret may hold slashes, so it goes first."""
    return os.path.basename(without_secrets(path))


def is_folder(path: str) -> bool:
    if not is_remote(path):
        return os.path.isdir(path)
    filesystem, inner = _filesystem(path)
    return bool(filesystem.isdir(inner))


def is_file(path: str) -> bool:
    if not is_remote(path):
        return os.path.isfile(path)
    filesystem, inner = _filesystem(path)
    return bool(filesystem.isfile(inner))


def open_file(path: str) -> IO[bytes]:
    if not is_remote(path):
        return open(path, "rb")
    filesystem, inner = _filesystem(path)
    return cast("IO[bytes]", filesystem.open(inner, "rb"))


def files_under(folder: str) -> list[str]:
    if not is_remote(folder):
        return list(_walk(folder))
    filesystem, inner = _filesystem(folder)
    return [join(folder, path.removeprefix(inner).lstrip("/")) for path in filesystem.find(inner)]


def names_in(folder: str) -> list[str]:
    if not is_remote(folder):
        return os.listdir(folder)
    filesystem, inner = _filesystem(folder)
    return [os.path.basename(path.rstrip("/")) for path in filesystem.ls(inner, detail=False)]


def _walk(folder: str) -> Iterator[str]:
    """Follows links to folders, but last, so that no folder comes twice and each by its own name."""
    seen, pending = set(), [folder]
    for top in pending:
        for parent, children, names in os.walk(top):
            if (real := os.path.realpath(parent)) in seen:
                children.clear()
                continue
            seen.add(real)
            pending += filter(os.path.islink, (os.path.join(parent, name) for name in sorted(children)))
            yield from (os.path.join(parent, name) for name in names)


def remove(path: str) -> None:
    if not is_remote(path):
        os.remove(path)
        return
    filesystem, inner = _filesystem(path)
    filesystem.rm_file(inner)  # `rm` would read [ ] ? * in the name as a glob


@contextmanager
def write_whole(path: str, partial: str | None = None, follows_links: bool = True) -> Iterator[IO[bytes]]:
    """A file that appears under its name complete, or not at all. Until then it may be called `partial`."""
    local = local_path(path)
    if local is None:
        content = io.BytesIO()
        yield content
        _upload(path, content.getvalue(), partial or _beside(path))
        return
    if follows_links and is_stream(local):
        with open(local, "ab") as device:  # it may stand for a log that the shell appends to
            yield device
        return
    local = os.path.realpath(local) if follows_links else os.path.abspath(local)
    partial = (partial and local_path(partial)) or _beside(local)
    try:
        os.makedirs(os.path.dirname(partial), exist_ok=True)
        with open(partial, "wb") as file:
            yield file
        os.makedirs(os.path.dirname(local), exist_ok=True)
        with suppress(OSError):  # a file that is replaced keeps its mode and, if we may, its owner
            former = os.stat(local)
            os.chmod(partial, stat.S_IMODE(former.st_mode))
            if hasattr(os, "chown"):
                os.chown(partial, former.st_uid, former.st_gid)
        os.replace(partial, local)
    except BaseException:
        with suppress(OSError):
            os.remove(partial)
        raise


def local_path(path: str) -> str | None:
    if not path.startswith(("file://", "local://")):
        return None if is_remote(path) else path
    return _filesystem(path)[1]


def _beside(path: str) -> str:
    return join(os.path.dirname(path), f".{os.urandom(8).hex()}.partial")


def _upload(url: str, content: bytes, partial: str) -> None:
    filesystem, inner = _filesystem(url)
    # An object store shows an upload only when it is whole, and has no folders to make: there
    # `makedirs` would create a mistyped bucket, and `mv` read the name as a glob.
    if filesystem.async_impl or filesystem.protocol == "memory":
        filesystem.pipe_file(inner, content)
        return
    try:
        filesystem.makedirs(os.path.dirname(inner), exist_ok=True)
        filesystem.pipe_file(_filesystem(partial)[1], content)
        _move(filesystem, _filesystem(partial)[1], inner)
    except BaseException:
        with suppress(Exception):
            remove(partial)
        raise


def _move(filesystem: Any, source: str, target: str) -> None:
    import fsspec

    if type(filesystem).mv is not fsspec.AbstractFileSystem.mv:
        filesystem.mv(source, target)
        return
    # What fsspec's own `mv` does, but that reads [ ] ? * in the name as a glob.
    filesystem.cp_file(source, target)
    filesystem.rm_file(source)
