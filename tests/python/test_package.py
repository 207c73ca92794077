"""The package as it is installed: its imports, its environment variables and its types."""

from pathlib import Path

import pytest

import halftile as ht
from processes import run_code, run_python


def test_torch_is_not_imported():
    run_code("""
        from calls import NAMES, make_call
        for name in NAMES:
            make_call(name)()
        assert "torch" not in sys.modules
    """)


def test_it_is_marked_as_typed():
    assert {"py.typed", "_native.pyi"} <= {path.name for path in Path(ht.__file__).parent.iterdir()}


@pytest.mark.parametrize("variable", ["HALFTILE_ISA", "HALFTILE_NUM_THREADS"])
def test_a_bad_environment_variable_is_an_error(variable):
    printed = run_code(
        """
        from calls import ht, make_call
        for call in (ht.isa, ht.get_num_threads, make_call("cast")):
            try:
                call()
            except ValueError as error:
                print(error)
        """,
        **{variable: "plenty"},
    )
    assert [variable in line and "plenty" in line for line in printed.splitlines()] == [True] * 3


@pytest.mark.parametrize("isa", [isa for isa in ht.available_isas() if isa != ht.isa()])
def test_the_other_instruction_sets(isa):
    assert run_code("import halftile; print(halftile.isa())", HALFTILE_ISA=isa) == isa
    here = Path(__file__).parent
    tests = [
        "test_edge_cases.py",
        "test_attention_edges.py",
        "test_stochastic.py::test_pinned_bits",
    ]
    paths = [str(here / test) for test in tests]
    run_python("-m", "pytest", "--quiet", "-p", "no:cacheprovider", *paths, HALFTILE_ISA=isa)
