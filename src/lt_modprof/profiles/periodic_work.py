"""Which of a window's steps hold work that comes at regular intervals."""

from lt_modprof.profiles.schema import ProfileData, Repeat


def repeat_of(profile: ProfileData) -> Repeat | None:
    return (profile.clock.repeat if profile.clock else None) or profile.run.repeat


def extra_work(profile: ProfileData) -> list[bool]:
    """For each recorded step, whether it has periodic work."""
    repeat, first = repeat_of(profile), profile.run.step
    if repeat is None or first is None:
        return [False] * profile.steps
    numbers = (
        first + index if row.number is None else row.number for index, row in enumerate(profile.step_rows)
    )
    return [repeat.comes_in(number) for number in numbers]
