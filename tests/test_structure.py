"""The shape of the package. `lint-imports` checks its layers."""

import re
from graphlib import TopologicalSorter
from pathlib import Path

import grimp

import pcx

PACKAGE = Path(pcx.__file__).parent


def test_no_import_cycle_even_for_type_checking():
    graph = grimp.build_graph("pcx", cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    assert len(list(TopologicalSorter(imports).static_order())) == len(imports)


def test_few_loose_modules():
    assert len(list(PACKAGE.glob("*.py"))) <= 5


def test_nothing_private_of_scikit_learn_and_nothing_that_silences_the_tools():
    unwanted = re.compile(
        r"sklearn[\w.]*\._|from sklearn\S* import .*\b_|fmt: skip|^ +\w+: Any = [^,]*$"
    )
    for file in PACKAGE.rglob("*.py"):
        if file.name != "layers.py":  # a field of a data class has that form too
            lines = file.read_text("utf-8").splitlines()
            assert not [line for line in lines if unwanted.search(line)], file
