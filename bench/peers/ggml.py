"""ggml, llama.cpp's library. Its activations and results are f32, whatever the weights' type."""

from collections.abc import Iterator
from functools import partial
from itertools import chain

from .. import ggml, limits, low_bit
from .. import problems as p
from ..data import WIDE, Array, convert
from .call import Call, Recipe, borrowing

VERSION = ggml.call("version").decode()


def _results(
    problem: p.Problem, nodes: ggml.Context, x: int, w: list[int], ids: list[int]
) -> list[int]:
    if isinstance(problem, p.Experts):
        return [nodes.node("mul_mat_id", *w, x, chosen) for chosen in ids]
    up, *gate = (nodes.node("mul_mat", matrix, x) for matrix in w)
    return [nodes.node("swiglu_split", *gate, up) if gate else up]


def _takes(buffer_type: int, problem: p.Problem, dtype: str) -> bool:
    """A buffer that repacks has kernels for only some types and sizes."""
    weights, nodes = ggml.Context(1), ggml.Context(2)
    w = weights.tensor(dtype, problem.shape("nk"))
    weights.allocate(buffer_type)
    product = nodes.node("mul_mat", w, nodes.tensor("f32", problem.shape("k")))
    return bool(ggml.call("backend_supports_op", ggml.BACKEND, product))


def _call(problem: p.Problem, operands: list[Array], dtype: str, buffer_type: int) -> Call:
    """All the copies of cold weights are in one graph, as a model's layers are."""
    x, *matrices = operands
    values: tuple[Array, ...] = ()
    if dtype in WIDE:
        stored = [convert(w, dtype) for w in matrices]
    else:
        assert isinstance(problem, p.Layer)
        rows, values = zip(*(low_bit.blocks(dtype, x.shape[1], i) for i in problem.weight_operands))
        stored = list(map(problem.repeat, rows))
    choices = list(problem.choices) if isinstance(problem, p.Experts) else []
    count = limits.copies(problem, sum(data.nbytes for data in stored))

    weights, nodes = (ggml.Context((count + 1) * (len(choices) + 4)) for _ in range(2))
    copies = [[weights.tensor(dtype, w.shape) for w in matrices] for _ in range(count)]
    weights.allocate(buffer_type)
    rows_in = nodes.tensor("f32", (len(x), 1, x.shape[1]) if choices else x.shape)
    ids = [nodes.tensor("i32", chosen.shape) for chosen in choices]
    results = [out for w in copies for out in _results(problem, nodes, rows_in, w, ids)]
    nodes.allocate(ggml.PLAIN)

    for tensor, array in zip([rows_in, *ids, *chain(*copies)], [x, *choices, *stored * count]):
        ggml.write(tensor, array)
    run = borrowing(nodes.computation(results), weights, nodes)
    shape = problem.shape(problem.result_axes)
    return Call(run, lambda _: ggml.read(results[0], shape), values, solves=len(results))


def recipes(problem: p.Problem, operands: list[Array], dtype: str) -> Iterator[Recipe]:
    plain = isinstance(problem, p.Linear) and not problem.fused
    if not (plain or isinstance(problem, p.Layer)) or dtype not in ggml.TYPES:
        return
    if problem.sizes["k"] % ggml.traits(dtype).block == 0:
        for buffer_type in ggml.buffer_types():
            if _takes(buffer_type, problem, dtype):
                yield partial(_call, problem, operands, dtype, buffer_type)
