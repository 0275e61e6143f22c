"""Making a ``scan`` draw as its author meant, before numba compiles it.

numba's generators accept invalid parameters, and a ``scan`` that returns no updates gives each of
its steps the same random numbers.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import pymc as pm
from pymc.distributions.custom import CustomDistRV
from pymc.distributions.simulator import SimulatorRV
from pymc.pytensorf import collect_default_updates
from pytensor.compile.builders import OpFromGraph
from pytensor.graph import Apply, Variable
from pytensor.graph.traversal import applys_between
from pytensor.scan.op import Scan
from pytensor.tensor.random.op import RandomVariable

from pymc_scientist.errors import UnsupportedModel
from pymc_scientist.problem.graphs import copy_graph, is_generator
from pymc_scientist.problem.validity import checked_inputs, is_formula


def mend_draws(
    outputs: Sequence[Variable], given: Mapping[Variable, Variable] | None = None
) -> list[Variable]:
    """A copy of a graph in which every step draws afresh, and invalid parameters raise."""
    return copy_graph(outputs, _mend, given)


def _mend(node: Apply, inputs: list[Variable]) -> Sequence[Variable] | None:
    if isinstance(node.op, Scan):
        return _with_updates(node.op, inputs)
    if isinstance(node.op, OpFromGraph):
        inputs = checked_inputs(node, inputs) if is_formula(node.op) else inputs
        graph = node.op.fgraph.unfreeze()
        return mend_draws(graph.outputs, dict(zip(graph.inputs, inputs, strict=True)))
    if isinstance(node.op, RandomVariable) and not isinstance(node.op, SimulatorRV | CustomDistRV):
        return node.clone_with_new_inputs(checked_inputs(node, inputs), strict=False).outputs
    return None


def _with_updates(op: Scan, inputs: list[Variable]) -> list[Variable]:
    """The loop's outputs, where each generator that was a constant is carried between steps."""
    graph, info = op.fgraph.unfreeze(), op.info
    results = mend_draws(graph.outputs)
    constants = list(zip(op.inner_non_seqs(graph.inputs), op.outer_non_seqs(inputs), strict=True))
    updates = {}
    if any(is_generator(inner) for inner, _ in constants):
        updates = collect_default_updates(results, must_be_shared=False)
    carried = {inner: outer for inner, outer in constants if inner in updates}
    kept = {inner: outer for inner, outer in constants if inner not in updates}

    end = len(results) - info.as_while  # the stopping condition comes last
    loop = Scan(
        [*graph.inputs[: len(graph.inputs) - len(constants)], *carried, *kept],
        [*results[:end], *(updates[inner] for inner in carried), *results[end:]],
        replace(
            info, n_untraced_sit_sot=info.n_untraced_sit_sot + len(carried), n_non_seqs=len(kept)
        ),
    )
    states, lengths = inputs[: op.nit_sot_arg_offset], op.outer_nitsot(inputs)
    outputs = loop(*states, *carried.values(), *lengths, *kept.values(), return_list=True)
    return outputs[: info.n_outer_outputs]


def require_explicit_inputs(model: pm.Model) -> None:
    """Refuse a ``scan`` that holds its own copy of a random variable, and would draw it anew."""
    nodes = list(applys_between([], list(model.named_vars.values())))
    in_loops = {v for node in nodes if isinstance(node.op, Scan) for v in node.inputs}
    generators = set(filter(is_generator, in_loops))
    if not generators:
        return
    for rv in model.basic_RVs:  # in the model's order, so the first match is the one at fault
        draws = [node for node in applys_between([], [rv]) if not isinstance(node.op, Scan)]
        if any(generators.intersection(node.inputs) for node in draws):
            raise UnsupportedModel(
                f"A `scan` uses {rv.name!r} without taking it as an argument, so PyTensor draws "
                "it anew inside the loop. Pass it in `non_sequences`."
            )
