"""Text that a run file keeps, so that a command can print it without importing torch."""

import json
from pathlib import Path

from pcx import __version__
from pcx.store.files import reading

AUDIT_TEXT = "audit_text"


def as_kept(text: str) -> list[str]:
    return [__version__, text]


def kept_audit(path: Path) -> str | None:
    """The audit as it stood when the run was saved, unless another release has made it."""
    with reading(path) as file:
        kept = file["run"].attrs.get(AUDIT_TEXT) if "run" in file else None
        version, text = (None, None) if kept is None else json.loads(kept)
    return text if version == __version__ else None
