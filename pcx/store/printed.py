"""Text that a run file keeps, so that a command can print it without importing torch."""

import json
from pathlib import Path

from pcx.store.files import reading

AUDIT_TEXT = "audit_text"


def kept_audit(path: Path) -> str | None:
    """The audit as it stood when the run was saved, if it had been made."""
    with reading(path) as file:
        kept = file["run"].attrs.get(AUDIT_TEXT) if "run" in file else None
        return None if kept is None else json.loads(kept)
