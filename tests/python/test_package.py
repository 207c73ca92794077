"""The package as it is installed: its imports, its environment variables and its types."""

import inspect
import pickle
import pydoc
from pathlib import Path

import numpy as np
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


def test_operations_look_like_functions():
    assert str(inspect.signature(ht.scaled_add)) == (
        "(x, y, *, a=1.0, b=1.0, stochastic=None, saturate=None)"
    )
    page = pydoc.plain(pydoc.render_doc(ht.scaled_add))
    assert "scaled_add(x, y, *, a=1.0" in page and "`y` broadcasts" in page
    assert pickle.loads(pickle.dumps(ht.cast)) is ht.cast


@pytest.mark.parametrize(
    ("count", "keywords", "words"),
    [
        (2, {}, "takes at most 1 positional"),
        (1, {"scale": 1, "key": 1}, "unexpected keyword argument 'key'"),
        (1, {"scale": 1, "scores": 1}, "multiple values for argument 'scores'"),
        (0, {"scale": 1}, "missing required argument 'scores'"),
        (1, {}, "missing required argument 'scale'"),
    ],
)
def test_arguments_that_do_not_match_the_signature(count, keywords, words):
    with pytest.raises(TypeError, match=f"ht_softmax_block: .*{words}"):
        ht.softmax_block(*[np.ones((1, 2), np.float32)] * count, **keywords)


def test_a_keyword_that_is_computed():
    assert ht.cast(np.float32([1]), **{"DTYPE".lower(): "float16"}).dtype == np.float16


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


def test_calls_that_alternate_their_keywords():
    """The binding remembers how the last call's arguments matched."""
    x = np.float32([1e6])
    for _ in range(2):
        assert ht.cast(x, "float16", saturate=True) == 65504
        with pytest.raises(TypeError, match="multiple values for argument 'dtype'"):
            ht.cast(x, "float16", dtype="float32")
        assert ht.cast(x, dtype="float32") == 1e6
        assert ht.cast(x, "float16") == np.inf
        with pytest.raises(TypeError, match="missing required argument 'x'"):
            ht.cast(dtype="float32")
