import doctest
from graphlib import TopologicalSorter

import grimp

from pcx.casebased.models import protopnet

PACKAGE = "pcx.casebased"
LAYERS = ["files", "models", "model", {"training", "inspection"}, "checkpoint", "network", "parts"]


def test_imports_form_layers_without_a_cycle():
    graph = grimp.build_graph("pcx", cache_dir=None)  # with those for types, and in functions
    assert not graph.find_illegal_dependencies_for_layers(LAYERS, {PACKAGE})
    imports = {
        m: graph.find_modules_directly_imported_by(m) for m in graph.find_descendants(PACKAGE)
    }
    assert not {"pcx", PACKAGE} & set().union(*imports.values())
    TopologicalSorter(imports).prepare()  # raises if there is a cycle


def test_the_example_of_protopnet_runs():
    results = doctest.testmod(protopnet)
    assert results.attempted and not results.failed
