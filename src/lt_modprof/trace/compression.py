"""gzip, through ISA-L where that has a build: it is two to three times as fast as zlib."""

import gzip
import zlib

try:
    from isal import igzip, isal_zlib

    GzipFile: type[gzip.GzipFile] = igzip.IGzipFile
    DAMAGE: tuple[type[Exception], ...] = (gzip.BadGzipFile, isal_zlib.error)  # type: ignore[assignment]
except ImportError:
    GzipFile = gzip.GzipFile
    DAMAGE = (gzip.BadGzipFile, zlib.error)
