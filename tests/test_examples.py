import runpy
from pathlib import Path

import nbclient
import nbformat
import torch

EXAMPLES = Path(__file__).parents[1] / "examples"
NOTEBOOKS = sorted(EXAMPLES.parent.glob("notebooks/*.ipynb"))
SMALL_DEMO = """
from pcx import demo

def shrink_demo(load=demo.load, train=demo.train, foreign_images=demo.foreign_images):
    import copy

    networks = {}

    def train_once(images, labels):
        key = images.numpy().tobytes()
        if key not in networks:
            networks[key] = train(images, labels, epochs=10)
        return copy.deepcopy(networks[key])

    demo.load = lambda split: tuple(x[: 600 if split == "train" else 200] for x in load(split))
    demo.train, demo.foreign_images = train_once, lambda: foreign_images(100)

shrink_demo()
"""


def test_signal_example_tells_knocks_from_whines(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = runpy.run_path(str(EXAMPLES / "signal_strategies.py"))
    prototypes = script["run"].predict(script["x"]).prototype
    assert (prototypes[1::4] != prototypes[3::4]).mean() > 0.9
    assert any(ax.lines for ax in script["run"].explain(script["x"][1]).plot(references=2).axes)


def test_notebooks_run_and_draw(tmp_path, monkeypatch):
    """To save time they share a kernel and a small demo, but each starts with no variables."""
    monkeypatch.delenv("MPLBACKEND", raising=False)
    cells = {path.name: nbformat.read(path, as_version=4).cells for path in NOTEBOOKS}
    joined = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(SMALL_DEMO)])
    for own_cells in cells.values():
        joined.cells += [nbformat.v4.new_code_cell("%reset -f"), *own_cells]
    for number, cell in enumerate(joined.cells):
        cell.id = f"cell-{number}"
    nbclient.execute(joined, cwd=str(tmp_path), timeout=300)
    assert cells
    for name, own_cells in cells.items():
        outputs = [output for cell in own_cells for output in cell.get("outputs", ())]
        shown = {kind for output in outputs for kind in output.get("data", ())}
        assert {"image/png", "text/html"} <= shown, name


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
