"""A view as JSON for a page that people pass on: with no secret, host name or home path in any text."""

import re
import socket
from functools import cache

import msgspec
from msgspec.structs import replace

from lt_modprof.redaction import for_sharing, hosts_in, without_hosts
from lt_modprof.reporters.html.view import View
from lt_modprof.reporters.sections.sources import SourceFiles

_STRING = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"')
_MAY_HOLD_A_PATH = re.compile(r"[/\\?@]|\.json")


def shareable_json(view: View) -> str:
    @cache
    def cleaned(literal: str) -> str:
        if not _MAY_HOLD_A_PATH.search(literal):
            return literal
        return msgspec.json.encode(for_sharing(msgspec.json.decode(literal))).decode()

    sources = list(map(_without_hosts, view.sources))
    by_rank = {rank: replace(each, sources=sources) for rank, each in view.by_rank.items()}
    data = msgspec.json.encode(replace(view, sources=sources, by_rank=by_rank)).decode()
    return _STRING.sub(lambda match: cleaned(match[0]), data)


def _without_hosts(source: SourceFiles) -> SourceFiles:
    hosts = {socket.gethostname(), *hosts_in([source.run, *source.files])}
    run, *files = (without_hosts(for_sharing(path), hosts) for path in (source.run, *source.files))
    return replace(source, run=run, files=tuple(files))
