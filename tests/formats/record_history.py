"""Records the fixture of a history, from built runs. No time in it was measured.

    PYTHONPATH=tests/support .venv/bin/python tests/formats/record_history.py

Run it once for each version of the format, and never for one that is out.
"""

import gzip
import json
import os
import tempfile
from pathlib import Path

from built_runs import history_of_every_kind

FOLDER = Path(__file__).resolve().parent

with tempfile.TemporaryDirectory() as folder:
    os.chdir(folder)
    history = history_of_every_kind()
text = json.dumps(history, separators=(",", ":"))
(FOLDER / f"history-v{history['schema_version']}.json.gz").write_bytes(gzip.compress(text.encode(), mtime=0))
