"""When the trackers are told the findings."""

from built_windows import steady
from msgspec.structs import replace

from lt_modprof.profiles.schema import Finding, Run
from lt_modprof.recording.protocols import Sink
from lt_modprof.recording.tracker_words import TrackerWords


class TextSink(Sink):
    def __init__(self):
        self.texts = []

    def send_findings(self, stage, text):
        self.texts.append(text())


def window(step, *codes):
    findings = tuple(Finding(code=code, cost_ms=step, message=f"at {step}") for code in codes)
    return replace(steady(), findings=findings, run=Run(step=step))


def test_only_news_is_sent_and_then_the_last_window():
    words = TrackerWords(sink := TextSink(), logs_report=False)
    words.draft_logged(window(1))
    windows = [window(1, "host-sync"), window(2, "host-sync"), window(3, "idle-gpu"), window(4, "idle-gpu")]
    for each in windows:
        words.window_published(each)
        words.draft_logged(each)
    words.run_ended(windows[-1])
    draft, *published = sink.texts
    assert "The costliest module is layers.N.mlp" in " ".join(draft.split())
    assert [text.splitlines()[-1] for text in published] == [
        "* host-sync (saves 1.00 ms a step): at 1",
        "* idle-gpu (saves 3.00 ms a step): at 3",
        "* idle-gpu (saves 4.00 ms a step): at 4",
    ]
