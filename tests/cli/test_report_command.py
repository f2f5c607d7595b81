"""From a folder to a report in one process, and the audit that a run file keeps."""

import subprocess
import sys

import pcx
from pcx.audit.auditor import Auditor
from pcx.store.printed import kept_audit

WITHOUT_TORCH = """
import atexit, sys
atexit.register(lambda: print("torch" in sys.modules))
from pcx.cli.main import main
main()
"""


def test_one_command_audits_once_and_its_run_answers_without_torch(
    command, own_model, folder, tmp_path, monkeypatch
):
    audits, run = [], Auditor.run
    monkeypatch.setattr(Auditor, "run", lambda self: audits.append(self) or run(self))
    said = command("report", *own_model, "--data", folder, "--n-prototypes", 1, "--save", "run.h5")
    assert len(audits) == 1 and "Checked: artifacts" in said and "Wrote report.html" in said
    assert (tmp_path / "report.html").stat().st_size > 100_000
    words = [sys.executable, "-c", WITHOUT_TORCH, "audit", "run.h5"]
    printed = subprocess.run(words, capture_output=True, text=True, check=True).stdout
    assert printed == f"{pcx.PCX.load('run.h5').audit()}\nFalse\n"
    command("mark", "run.h5", "--label", 0, "--prototype", 0, "--mark", "spurious")
    assert kept_audit(tmp_path / "run.h5") is None


def test_a_report_needs_a_run_or_else_a_model_and_data(command):
    assert "--model and --data" in command("report", "--model", "resnet18", fails=True)
    assert "--size is for a new fit" in command("report", "run.h5", "--size", 32, fails=True)


def test_an_audit_is_made_anew_after_a_name_has_changed(model, train, monkeypatch):
    run = pcx.PCX(None, n_prototypes=1).fit(pcx.extract(model, (train[0][:200], train[1][:200])))
    first, audits, new_audit = run.audit(), [], Auditor.run
    monkeypatch.setattr(Auditor, "run", lambda self: audits.append(self) or new_audit(self))
    first.samples["p_label_error"] = -1.0
    assert (run.audit().samples["p_label_error"] >= 0).all() and not audits
    run.mark(0, 0, name="plain").audit()
    assert len(audits) == 1
