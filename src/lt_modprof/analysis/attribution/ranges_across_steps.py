"""Cuts ranges at the ends of steps. A step may end inside a range of the user's, or in a module's call."""

from lt_modprof.analysis.attribution.steps import Steps
from lt_modprof.analysis.intervals import start_of
from lt_modprof.trace.names import Kind
from lt_modprof.trace.reader import Span, Trace


def cut_at_steps(trace: Trace, steps: Steps) -> set[Span]:
    """Gives such a range a piece in each step. Returns the later pieces, which are no calls of their own.

    Else all of it would weigh as its first step does, and hold our own work between and after the steps.
    """
    if trace.metadata is None:  # in other tools' traces, nothing lies between the steps, and all weigh alike
        return set()
    main = trace.threads[steps.main_thread]
    ranges = [span for span in main if span.kind is Kind.RANGE or span.kind is Kind.MODULE]
    window_end = steps.bounds[-1][1]
    left_open = [span for span in ranges if span.start < window_end < span.end]
    pieces = [piece for span in ranges for piece in _cut(span, steps)]
    for span in left_open:
        pieces += _begun_before_the_window(span, pieces, main, steps)
    main += pieces
    for piece in pieces:
        trace.by_kind[piece.kind].append(piece)
    return set(pieces)


def _cut(span: Span, steps: Steps) -> list[Span]:
    """Shortens it to the step in which it begins, and returns its pieces in the later ones."""
    first = steps.index(span.start)
    first_start, first_end = steps.bounds[first]
    if first_start <= span.start and span.end <= first_end:
        return []
    later = [(start, end) for start, end in steps.bounds[first:] if span.start < start < span.end]
    pieces = [_piece(span, start, min(end, span.end)) for start, end in later]
    if first_start <= span.start < first_end:
        span.end = first_end
    elif pieces:  # it began between steps, and must not lie around its own pieces
        span.end = span.start
    return pieces


def _begun_before_the_window(span: Span, pieces: list[Span], main: list[Span], steps: Steps) -> list[Span]:
    """Steps repeat, so a range that is open at the window's end was open at its start. Torch leaves that out.

    It ends where its like does in a later step, if both steps begin with the same operators.
    """
    ends = {end for _, end in steps.bounds}
    start, end = steps.bounds[0]
    alike = [each for each in pieces if (each.kind, each.name) == (span.kind, span.name)]
    if not alike or any(each.start == start or each.end in ends for each in alike):
        return []
    like = alike[0]
    its_operators = _operators(main, like.start, like.end)
    operators = _operators(main, start, end)[: len(its_operators)]
    if [each.name for each in operators] != [each.name for each in its_operators]:
        return []
    done = max((each.end for each in operators), default=start)
    trailing_ns = like.end - max((each.end for each in its_operators), default=like.start)
    following = (each.start for each in main if each.start >= done and each.kind is not Kind.RUNTIME)
    return [_piece(span, start, min(done + max(trailing_ns, 0), end, *following))]


def _operators(main: list[Span], start: int, end: int) -> list[Span]:
    found = [span for span in main if start <= span.start < end and span.kind is Kind.OPERATOR]
    return sorted(found, key=start_of)


def _piece(span: Span, start: int, end: int) -> Span:
    return Span(start, end, span.kind, span.name, thread=span.thread, external_id=span.external_id)
