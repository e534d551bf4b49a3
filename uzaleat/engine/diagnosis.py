"""Finds the op behind a loss or a gradient that is not finite.

The batch runs again, in plans that add a probe to each op. The search then goes back from the loss or the gradient,
through tensors that are not finite, so an infinity that does no harm, such as a mask's, is never met.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from uzaleat.batch import Batch
from uzaleat.engine.device import Device
from uzaleat.engine.feeding import MicroBatches, Run
from uzaleat.engine.precomputing import Precomputed
from uzaleat.engine.scoring import Scorer, TrainingPass, Whole, clear_gradients
from uzaleat.engine.updating import gradient_of
from uzaleat.engine.weights import Weight
from uzaleat.errors import UzaleatError
from uzaleat.graph import Origin, Tensor, traced_at
from uzaleat.graph.loops.body import Body
from uzaleat.graph.loops.loop import Loop
from uzaleat.graph.ops.elementwise import Elementwise, abs_, square, where
from uzaleat.graph.ops.leaves import Parameter, Variable
from uzaleat.graph.ops.reductions import Reduce, sum_
from uzaleat.graph.ops.updates import Assign
from uzaleat.graph.ops.views import Concat, reshape
from uzaleat.graph.rewrite import Rewrite, rewrite
from uzaleat.graph.shapes import fixed_size
from uzaleat.graph.tensor import Array, Node, Op, nodes_behind

# A probe sums these over a tensor. Each outweighs any count of the one before, so the sum tells the worst of them.
KINDS = {"-inf": 1.0, "inf": 2.0**40, "NaN": 2.0**80}
FINITE, NAN = 0, len(KINDS)
_READINGS = "diagnosis.readings"


@dataclass(frozen=True)
class Diagnosis:
    """Where the first number that is not finite came from. Its `str` is the whole explanation."""

    op: str  # such as "log"; empty if a weight is at fault
    place: str | None  # FILE:LINE, with :COLUMN in GUTR; None where the source's lines are not known
    backward: bool  # the op's gradient gave it
    value: str  # "NaN", "inf" or "-inf"
    text: str

    def __str__(self) -> str:
        return self.text


class NotFiniteError(UzaleatError):
    """A loss or a gradient is not finite."""

    def __init__(self, message: str, diagnosis: Diagnosis | None = None) -> None:
        super().__init__(message + f"\n{diagnosis}" * bool(diagnosis))
        self.diagnosis = diagnosis


class _Site(NamedTuple):
    """An origin that also names the op. The nodes of the op's gradient inherit it."""

    op: str
    origin: Origin | None
    weight: str | None  # the last that was declared before it

    def lines(self) -> str:
        return self.origin.lines() if self.origin else ""

    def explain(self, message: str) -> str:
        if self.origin:
            return self.origin.explain(message)
        return f"after the weight {self.weight!r}: {message}" if self.weight else message


def _name_of(op: Op) -> str:
    if isinstance(op, Elementwise | Reduce):
        return op.formula if isinstance(op, Elementwise) else op.kind
    return "scan" if isinstance(op, Loop) else op.label


def _with_sites(results: Sequence[Tensor]) -> list[Tensor]:
    weight = None

    def sited(op: Op) -> Op:
        if not isinstance(op, Loop):
            return op
        steps = tuple((sited(inner), sources) for inner, sources in op.body.steps)
        sites = (_Site(_name_of(inner), at, weight) for (inner, _), at in zip(steps, op.body.origins, strict=True))
        return replace(op, body=replace(op.body, steps=steps, origins=tuple(sites)))

    def rule(node: Node, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        nonlocal weight
        for x in inputs:
            weight = x.node.op.name.removeprefix("weights.") if isinstance(x.node.op, Parameter) else weight
        with traced_at(_Site(_name_of(node.op), node.origin, weight)):
            return sited(node.op).node(*inputs).outputs if inputs else node.outputs

    return rewrite(results, [], rule)[0]


def _is_finite(x: Tensor) -> Tensor:
    return abs_(x) < math.inf


def _probe(x: Tensor) -> Tensor:
    """It tests by `<` alone, since a GPU's compiler may take `x == x` for true."""
    low, high, nan = KINDS.values()
    return reshape(sum_(where(_is_finite(x), 0, where(x < 0, low, where(x > 0, high, nan))), None), [1])


def _kinds(readings: Array) -> list[int]:
    return [int(kind) for kind in np.searchsorted([*KINDS.values()], readings, side="right")]


def _is_watched(x: Tensor) -> bool:
    """Whole numbers are finite, and a constant is the doing of the op that takes it."""
    return x.dtype == "float32" and bool(x.node.inputs or x.node.op.external)


def _probed_tensors(node: Node) -> list[Tensor]:
    """Its outputs. An elementwise op adds what it made of finite operands, and `where` what it took from each side."""
    tensors = [y for y in node.outputs if _is_watched(y)]
    if isinstance(node.op, Elementwise) and tensors:
        fresh = tensors[0]
        for x in filter(_is_watched, node.inputs):
            fresh = where(_is_finite(x), fresh, 0)
        tensors.append(fresh)
        if node.op.formula == "where":
            condition, a, b = node.inputs
            tensors += [where(condition, a, 0), where(condition, 0, b)]
    return tensors


@dataclass(eq=False)
class _Fault:
    """A tensor that is not finite, with those of its operands that may have made it so."""

    node: Node
    kind: int  # its place in KINDS, from 1
    causes: list["_Fault"]
    backward: bool
    order: int = field(default_factory=itertools.count().__next__)


Faults = dict[Tensor, _Fault]


def _faults_of(tensors: Iterable[Tensor], faults: Faults) -> list[_Fault]:
    return [faults[x] for x in tensors if x in faults]


class _Probed:
    """A copy of the graph behind `roots`, in which each `wanted` node is followed at once by its probes."""

    def __init__(self, roots: Sequence[Node], wanted: Callable[[Node], bool] = lambda node: True) -> None:
        self._sizes: dict[Node, int] = {}  # of each node's readings
        self._bodies: dict[Node, tuple[list[Tensor], list[Tensor], _Probed]] = {}
        probes: list[Tensor] = []

        def rule(node: Node, inputs: Sequence[Tensor]) -> Sequence[Tensor] | None:
            if not node.outputs or not wanted(node):
                return None
            if isinstance(node.op, Loop):
                *outputs, of_turns = self._loop(node, node.op, inputs)
                added = [of_turns]
            else:
                outputs = list((new := node.again(inputs)).outputs)
                added = [_probe(x) for x in _probed_tensors(new)]
            probes.extend(added)
            self._sizes[node] = sum(fixed_size(x.shape) for x in added)
            return outputs

        self.copy = Rewrite(roots, rule)
        self.readings = Concat(0)(*probes)

    def _loop(self, node: Node, op: Loop, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """With one more output: the readings of each turn."""
        slots, results = op.body.opened(inputs[0].shape[0] if inputs[0].shape else 1)
        inner = _Probed([x.node for x in (*slots, *results)])
        self._bodies[node] = slots, results, inner
        body = Body.between([inner.copy[x] for x in slots], [*(inner.copy[y] for y in results), inner.readings])
        return replace(op, body=body).node(*inputs).outputs

    def add_faults(self, readings: Array, faults: Faults, backward: bool) -> None:
        """`faults` has those of earlier plans, or in a loop's body, those of its slots' arguments."""
        kinds, start = _kinds(readings), 0
        for node, size in self._sizes.items():
            own, start = kinds[start : start + size], start + size
            if not any(own):
                for y in node.outputs:  # a slot's share of its argument may be finite
                    faults.pop(y, None)
            elif isinstance(node.op, Loop):
                self._add_turns(node, node.op, readings[start - size : start], faults, backward)
            else:
                causes = _faults_of(node.inputs or node.outputs, faults)
                if isinstance(node.op, Elementwise):
                    whole, fresh, *sides = own
                    taken = [x for x, kind in zip(node.inputs[1:], sides, strict=False) if kind]
                    causes = [] if fresh == whole else _faults_of(taken, faults) if sides else causes
                for y, kind in zip(filter(_is_watched, node.outputs), own, strict=False):
                    faults |= {y: _Fault(node, kind, causes, backward)} if kind else {}

    def _add_turns(self, node: Node, op: Loop, readings: Array, faults: Faults, backward: bool) -> None:
        slots, results, inner = self._bodies[node]
        arguments, by_turn = [faults.get(x) for x in node.inputs], readings.reshape(op.turns, -1)
        outputs: list[list[_Fault]] = [[] for _ in results]
        for turn in op.order():
            found = {slot: fault for slot, fault in zip(slots, arguments, strict=True) if fault}
            inner.add_faults(by_turn[turn], found, backward)
            arguments[: op.states] = [found.get(y) for y in results[: op.states]]
            for index, y in enumerate(results):
                outputs[index] = outputs[index] * (index >= op.states) + _faults_of([y], found)
        for y, causes in zip(node.outputs, outputs, strict=True):
            faults |= {y: _Fault(node, max(cause.kind for cause in causes), causes, backward)} if causes else {}


def _first(faults: Sequence[_Fault]) -> _Fault:
    """The earliest that gave rise to the worst of these: a NaN from no NaN, or an infinity from no infinity.

    One that follows from constants alone is most likely a mask, so any other goes before it.
    """

    def worst(among: Sequence[_Fault]) -> list[_Fault]:
        kind = max((fault.kind for fault in among), default=FINITE)
        return [fault for fault in among if fault.kind == kind]

    pending, ends = worst(faults), []
    seen = set(pending)
    while pending:
        fault = pending.pop()
        causes = worst([cause for cause in fault.causes if (cause.kind == NAN) == (fault.kind == NAN)])
        ends += [] if causes else [fault]
        pending += set(causes) - seen
        seen.update(causes)
    return min(ends, key=lambda fault: (fault.node.is_known, fault.order))


def _described(fault: _Fault, verb: str) -> Diagnosis:
    value, op, site = [*KINDS][fault.kind - 1], fault.node.op, fault.node.origin
    if isinstance(op, Variable):
        return Diagnosis("", None, False, value, f"the weight {op.name.removeprefix('weights.')!r} holds {value}")
    site = site if isinstance(site, _Site) else _Site(_name_of(op), site, None)
    who, phase = (f"the gradient of `{site.op}`", "backward") if fault.backward else (f"`{site.op}`", "forward")
    text = site.explain(f"{who} {verb} {value}, in the {phase} pass")
    return Diagnosis(site.op, str(site.origin) if site.origin else None, fault.backward, value, text)


def _explained(faults: Sequence[_Fault]) -> Diagnosis:
    last = _first(faults)
    if not last.causes or last.kind != NAN:
        return _described(last, "gave")
    first = _described(_first(last.causes), "gave")
    return replace(first, text=f"{first}\n{_described(last, 'turned that into')}")


class _Rerun:
    """One plan of the search. The readings are an effect, so that recomputation keeps the backward pass small."""

    def __init__(self, device: Device, parts: MicroBatches, probed: _Probed, loss: Tensor, effects: list[Node]) -> None:
        self._device, self._probed, self._backward = device, probed, bool(effects)
        store = Assign().node(Variable(_READINGS, probed.readings.shape)(), probed.readings)
        effects = [*map(probed.copy.effect, effects), store]
        self._program = parts.load(device, [probed.copy[loss]], effects, self._backward, temporary=True)
        self._readings = device.variable(_READINGS, (fixed_size(probed.readings.shape),))
        device.forget(_READINGS)

    def add_faults(self, run: Run, faults: Faults) -> Faults:
        self._program.run(*run)
        self._probed.add_faults(self._readings.read(), faults, self._backward)
        return faults


def diagnose(device: Device, training: TrainingPass, batch: Batch, seed: int, step: int) -> Diagnosis | None:
    """None if the batch's loss and gradients are finite. The loss is not scaled, and no weight changes."""
    losses, *extra = results = _with_sites(training.results)
    runs = list(training.runs(batch, seed, step, 1.0, Whole.of(batch)))
    forward = _Rerun(device, training.parts, _Probed([y.node for y in results]), losses, [])
    of_runs: list[Faults] = []
    for run in runs:
        of_runs.append(faults := forward.add_faults(run, {}))
        if losses in faults:
            return _explained([faults[losses]])
    del forward

    added = training.gradients(results)
    effects = [effect for of_weight in added.values() for effect in of_weight]
    if not effects:
        return None
    # A product that goes straight into a weight's gradient has no memory of its own, so that is probed in its place.
    direct = {effect.inputs[1].node for effect in effects if effect.inputs[1].node.op.accumulates}
    unprobed = {*nodes_behind(y.node for y in results), *direct, *(effect.inputs[0].node for effect in effects)}
    seeded = _Probed([losses.node, *effects], lambda node: node not in unprobed)
    backward = _Rerun(device, training.parts, seeded, losses, effects)
    totals = _Totals(device, added)
    try:
        for run, faults in zip(runs, of_runs, strict=True):
            backward.add_faults(run, faults)
            if found := totals.faults(faults):
                return _explained(_faults_of(extra, faults) or found)
        return totals.overflow()
    finally:
        clear_gradients(device, added)


def diagnose_scoring(device: Device, scorer: Scorer, batch: Batch) -> Diagnosis | None:
    """As `diagnose`, outside training. What is computed once from the weights is probed too."""

    def unfolded(node: Node, inputs: Sequence[Tensor]) -> Sequence[Tensor] | None:
        op = node.op
        return [op.expression.value] if isinstance(op, Precomputed) and not op.expression.quantized else None

    (losses,) = _with_sites(rewrite([scorer.graph], [], unfolded)[0])
    forward = _Rerun(device, scorer.parts, _Probed([losses.node]), losses, [])
    faults = (forward.add_faults(run, {}).get(losses) for run in scorer.parts.of(batch))
    return next((_explained([fault]) for fault in faults if fault), None)


class _Totals:
    """Probes the weights' gradients, as far as they have been added up."""

    def __init__(self, device: Device, added: Mapping[Weight, Sequence[Node]]) -> None:
        grads = [gradient_of(weight) for weight in added]
        squares = [reshape(sum_(square(grad), None), [1]) for grad in grads]
        self._program = device.load([Concat(0)(*map(_probe, grads)), Concat(0)(*squares)], [], {}, temporary=True)
        self._added, self._squares = added, np.zeros(len(added), np.float32)

    def faults(self, faults: Faults) -> list[_Fault]:
        readings, self._squares = self._program.run({}, {})
        found = []
        for effects, kind in zip(self._added.values(), _kinds(readings), strict=True):
            terms = [effect.inputs[1] for effect in effects]
            operands = [x for term in terms for x in (term.node.inputs if term.node.op.accumulates else [term])]
            found += [_Fault(terms[0].node, kind, _faults_of(operands, faults), True)] if kind else []
        return found

    def overflow(self) -> Diagnosis | None:
        """Each gradient is finite, and yet their norm may not be."""
        if self._squares.sum(dtype=np.float64) < np.finfo(np.float32).max:
            return None
        name = [*self._added][int(self._squares.argmax())].name
        return Diagnosis("", None, True, "inf", f"the gradient of the weight {name!r} is so large that its norm is inf")
