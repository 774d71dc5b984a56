"""On a GPU, many operators launch nothing."""

from device_model import record

from lt_modprof.reporters.sections.unowned_notes import unowned_notes


def test_the_note_names_no_operator_without_time(tmp_path):
    def program(device):
        with device.module("net"):
            device.kernel(1)
        device.kernel(20)
        with device.op("aten::view"):
            device.work(0.1)

    (note,) = unowned_notes(record(program).load(tmp_path))
    assert note.endswith("aten::mm (20 ms).")
