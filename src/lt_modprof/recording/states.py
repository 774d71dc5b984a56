"""A recorder's states, and the ways between them."""

from enum import Enum, auto


class State(Enum):
    IDLE = auto()  # no window is planned
    WAITING = auto()  # for the plan's first profiled batch, or for the end of a validation
    WARMING_UP = auto()  # the profiler runs, and its events are thrown away
    RECORDING = auto()
    SKIPPING = auto()  # the plan runs its course without this process: it does not record, or has failed
    CLOSED = auto()


TRANSITIONS = {
    State.IDLE: {State.WAITING, State.SKIPPING, State.CLOSED},
    State.WAITING: {State.WARMING_UP, State.SKIPPING, State.IDLE, State.CLOSED},
    State.WARMING_UP: {State.RECORDING, State.WAITING, State.SKIPPING, State.IDLE, State.CLOSED},
    State.RECORDING: {State.WAITING, State.SKIPPING, State.IDLE, State.CLOSED},
    State.SKIPPING: {State.IDLE, State.CLOSED},
    State.CLOSED: set(),
}
