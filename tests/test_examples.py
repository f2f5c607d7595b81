import runpy
from pathlib import Path

EXAMPLES = Path(__file__).parents[1] / "examples"


def test_signal_example_tells_knocks_from_whines(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = runpy.run_path(str(EXAMPLES / "signal_strategies.py"))
    prototypes = script["run"].predict(script["x"]).prototype
    assert (prototypes[1::4] != prototypes[3::4]).mean() > 0.9
    assert any(ax.lines for ax in script["run"].explain(script["x"][1]).plot(references=2).axes)
