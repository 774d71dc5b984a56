"""What each rank tells the one that reports."""

from msgspec.structs import astuple

from lt_modprof.profiles.job_status import RankStatus


class Beat(RankStatus, frozen=True, array_like=True):
    """Without the fields' names, since a job may have thousands of ranks."""

    count: int = 0  # of this rank's beats
    fetches: int = 0
    is_overdue: bool = False  # it has not moved for longer than `patience_s`
    patience_s: float = 0.0
    collectives: dict[str, int] = {}  # noqa: RUF012 - msgspec copies it

    def as_status(self) -> RankStatus:
        return RankStatus(*astuple(self)[: len(RankStatus.__struct_fields__)])
