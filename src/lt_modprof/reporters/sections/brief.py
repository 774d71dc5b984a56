"""A profile in a few lines, for the top of a comment and for a tracker's page."""

from lt_modprof.profiles.folding import top
from lt_modprof.profiles.labels import figure
from lt_modprof.profiles.schema import ProfileData
from lt_modprof.reporters.sections.blocks import Section, paragraphs
from lt_modprof.reporters.sections.values import DEVICE_NAMES, ms, share
from lt_modprof.reporters.sections.verdict import bound_sentence


def brief_verdict(profile: ProfileData) -> Section:
    kind = "An unprofiled" if profile.clock else "A profiled"
    sentences = [f"{kind} step takes {figure(profile.wall_ms)} ms.", bound_sentence(profile)]
    for row in top(profile.modules, 1):
        if profile.phases.total_ms and not (profile.is_cut_off or profile.has_host_times_only):
            sentences.append(
                f"The costliest module is {profile.label(row.name)}, with {ms(row.times.self_ms)} ms or "
                f"{share(row.mean_rank_ms, profile.phases.total_ms)} of a profiled step's "
                f"{DEVICE_NAMES[profile.device]} time."
            )
    return paragraphs([" ".join(filter(None, sentences))])
