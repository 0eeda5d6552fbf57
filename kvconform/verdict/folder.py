"""The folder of a report, before anything is written to it. This module does not import torch."""

import tempfile
from pathlib import Path

TRACES = Path("traces")


def clear_folder(folder: Path) -> None:
    """Removes an earlier report and its traces, and nothing else. Raises OSError if the folder cannot be written."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
        had_report = (folder / "report.json").exists()
        for name in ("report.json", "junit.xml", "report.html"):
            (folder / name).unlink(missing_ok=True)
        if (traces := folder / TRACES).exists():
            tempfile.TemporaryFile(dir=traces).close()
        for trace in traces.glob("*-seed*.jsonl") if had_report else ():
            trace.unlink()
    except OSError as error:
        raise OSError(f"the report cannot be written to {folder}: {error.strerror}") from error
