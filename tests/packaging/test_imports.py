"""import-linter checks the layers. This checks what lies within each."""

import graphlib

import grimp


def test_no_modules_import_each_other_in_a_circle():
    graph = grimp.build_graph("bullwork", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    # This raises CycleError, with the modules of the circle.
    order = list(graphlib.TopologicalSorter(imports).static_order())
    assert order.index("bullwork.errors") < order.index("bullwork.app")
