import sys
import warnings

import pytest
import torch

from pcx.cli.main import main


@pytest.fixture
def command(monkeypatch, capsys, tmp_path):
    """Runs `pcx` in a scratch folder, and gives its output or its error."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(warnings, "formatwarning", warnings.formatwarning)

    def call(*words, fails=False):
        monkeypatch.setattr(sys, "argv", ["pcx", *map(str, words)])
        with pytest.raises(SystemExit) as exit_:
            main()
        assert bool(exit_.value.code) == fails, exit_.value.code
        return str(exit_.value.code) if fails else capsys.readouterr().out

    return call


@pytest.fixture
def own_model(tmp_path, model):
    (tmp_path / "net.py").write_text("from pcx.demo import SmallCNN as build\n")
    torch.save(model.state_dict(), tmp_path / "w.pt")
    return "--model", "net.py:build", "--weights", "w.pt"
