"""Where benchmarks keep their journals."""

import tempfile
from pathlib import Path


def in_new_folder(measure):
    # Beside the checkout, because the system's temporary folder may be in memory.
    with tempfile.TemporaryDirectory(dir=Path(__file__).parent) as folder:
        return measure(Path(folder))
