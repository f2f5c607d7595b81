import runpy
from pathlib import Path

import nbclient
import nbformat
import pytest
import torch

EXAMPLES = Path(__file__).parents[1] / "examples"


def test_signal_example_tells_knocks_from_whines(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = runpy.run_path(str(EXAMPLES / "signal_strategies.py"))
    prototypes = script["run"].predict(script["x"]).prototype
    assert (prototypes[1::4] != prototypes[3::4]).mean() > 0.9
    assert any(ax.lines for ax in script["run"].explain(script["x"][1]).plot(references=2).axes)


@pytest.mark.parametrize(
    "path", sorted(EXAMPLES.parent.glob("notebooks/*.ipynb")), ids=lambda p: p.stem
)
def test_notebook_runs_and_draws(path, tmp_path, monkeypatch):
    monkeypatch.delenv("MPLBACKEND", raising=False)
    notebook = nbformat.read(path, as_version=4)
    nbclient.execute(notebook, cwd=str(tmp_path), timeout=300)
    shown = {
        kind
        for cell in notebook.cells
        for out in cell.get("outputs", ())
        for kind in out.get("data", ())
    }
    assert {"image/png", "text/html"} <= shown


def test_ood_protocol_on_local_folders(model, folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("net.py").write_text("from pcx.demo import SmallCNN\n")
    torch.save(model.state_dict(), "w.pt")
    for part in ("train", "test"):
        Path(part).symlink_to(folder)
    words = f". --model net.py:SmallCNN --weights w.pt --no-download --ood {folder}/8_bag"
    monkeypatch.setattr("sys.argv", ["ood_protocol.py", *words.split()])
    results = runpy.run_path(str(EXAMPLES / "ood_protocol.py"))["results"]
    assert results.overview().shape == (10, 5)
