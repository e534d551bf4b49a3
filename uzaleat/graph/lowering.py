"""From a fused graph to instructions: views become strides, and results go straight to where they are wanted."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from uzaleat.graph.accumulation import AddProduct
from uzaleat.graph.fusion import ADD, COPY, ZERO, Map, MapReduce
from uzaleat.graph.loops.body import Slot
from uzaleat.graph.loops.kernels import Put, Repeat, Take
from uzaleat.graph.loops.loop import Loop
from uzaleat.graph.ops.indexing import AddToColumns, ScatterAdd
from uzaleat.graph.ops.leaves import Constant, Input, Number, Variable
from uzaleat.graph.ops.updates import AddTo, Assign
from uzaleat.graph.ops.views import Broadcast, Concat, Reshape, Slice, Transpose
from uzaleat.graph.plan import Block, Instruction, Plan, View, dense_strides
from uzaleat.graph.shapes import Axis, Shape, broadcast_shapes, symbolic_axis
from uzaleat.graph.tensor import Layout, Node, Op, Tensor, nodes_behind

_VIEW_OPS = Reshape | Broadcast | Transpose | Slice


def _assigned_in_place(nodes: Sequence[Node]) -> list[Node]:
    """The assignments whose value can be written straight to its variable.

    The value is elementwise, and is made after every other use of the variable, or reads it element by element.
    """
    if not (assignments := [node for node in nodes if isinstance(node.op, Assign)]):
        return []
    viewed: dict[Tensor, str] = {}  # the variable that a tensor is, or is a view of
    last_use: dict[str, int] = {}
    for node in nodes:
        if isinstance(node.op, Variable):
            viewed[node.outputs[0]] = node.op.name
        elif isinstance(node.op, _VIEW_OPS) and node.inputs[0] in viewed:
            viewed[node.outputs[0]] = viewed[node.inputs[0]]
        for x in node.inputs[isinstance(node.op, Assign) :]:
            if x in viewed:  # a view may have its elements in other places, so it counts as used a little later
                moment = 2 * node.serial + (not isinstance(x.node.op, Variable))
                last_use[viewed[x]] = max(moment, last_use.get(viewed[x], 0))
    counts = Counter(viewed[node.inputs[0]] for node in assignments)
    return [
        node
        for node in assignments
        for name, value in [(viewed[node.inputs[0]], node.inputs[1].node)]
        if isinstance(value.op, Map) and counts[name] == 1 and last_use.get(name, 0) <= 2 * value.serial
    ]


class _Lowering:
    def __init__(self, capacities: Mapping[Axis, int], chunked: Axis | None) -> None:
        self.capacities, self.chunked = capacities, chunked
        self.plan = Plan([], {}, [], [], {}, list(capacities))
        self.views: dict[Tensor, View] = {}
        self.wanted: dict[Tensor, View] = {}  # where a result should be written, to save a copy
        self.added: set[Tensor] = set()  # results that are added to their place
        self.uses: Counter[Tensor] = Counter()

    def compute(self, outputs: Sequence[Tensor], effects: Sequence[Node] = (), pinned: bool = False) -> list[View]:
        """Gives each output a dense block of its own."""
        nodes = nodes_behind([*(tensor.node for tensor in outputs), *effects])
        self.uses.update([*outputs, *(tensor for node in nodes for tensor in node.inputs)])
        places = [self.fresh(tensor, pinned) for tensor in outputs]
        for tensor, place in zip(outputs, places, strict=True):
            self.offer(tensor, place)
        for node in _assigned_in_place(nodes):
            self.offer(node.inputs[1], self.variable(node.inputs[0]))
        for node in reversed(nodes):
            self.offer_places(node)
        for node in nodes:
            self.lower(node)
        for tensor, place in zip(outputs, places, strict=True):
            self.copy(self.views[tensor], place, tensor.node)
        return places

    def sized(self, shape: Shape) -> tuple[int, ...]:
        return tuple(self.capacities[dim] if isinstance(dim, Axis) else dim for dim in shape)

    def fresh(self, tensor: Tensor, pinned: bool = False, variable: str | None = None) -> View:
        shape = self.sized(tensor.shape)
        return View(Block(math.prod(shape), variable, pinned), shape, dense_strides(shape), tensor.dtype, tensor.axis)

    def variable(self, tensor: Tensor) -> View:
        op = tensor.node.op
        assert isinstance(op, Variable)
        return self.plan.variables.setdefault(op.name, self.fresh(tensor, variable=op.name))

    def sums_chunks(self, node: Node) -> bool:
        return self.chunked in {x.axis for x in node.inputs} - {y.axis for y in node.outputs} - {None}

    def offer(self, tensor: Tensor, place: View, add: bool = False) -> None:
        """Has the op that makes `tensor` write it to `place`, if it can."""
        op = tensor.node.op
        if tensor in self.wanted or tensor.dtype != place.dtype or (add and self.uses[tensor] > 1):
            return
        if not add and self.sums_chunks(tensor.node):  # it is cleared before the loop, so its block must be its own
            return
        if isinstance(op, Reshape):
            (source,) = tensor.node.inputs
            if (reshaped := place.reshaped(self.sized(source.shape))) is not None:
                self.offer(source, reshaped, add)
        elif tensor.node.inputs and not isinstance(op, _VIEW_OPS) and place.lies(op.writes) and op.accumulates >= add:
            self.wanted[tensor] = place
            if add:
                self.added.add(tensor)

    def offer_places(self, node: Node) -> None:
        if isinstance(node.op, AddTo):
            self.offer(node.inputs[1], self.variable(node.inputs[0]), add=True)
        elif isinstance(node.op, Concat):
            whole = self.wanted.setdefault(node.outputs[0], self.fresh(node.outputs[0]))
            for part, cut in zip(node.inputs, node.op.slices(node.inputs), strict=True):
                self.offer(part, whole.sliced(cut.axis, cut.start, cut.stop))
        elif isinstance(node.op, AddToColumns | AddProduct):
            whole = self.wanted.setdefault(node.outputs[0], self.fresh(node.outputs[0]))
            if self.uses[node.inputs[0]] == 1:
                self.offer(node.inputs[0], whole)

    def copy(self, source: View, target: View, node: Node) -> None:
        if source != target:
            self.plan.instructions.append(
                Instruction(Map(COPY, target.dtype), (source,), (target,), False, node.origin)
            )

    def laid(self, tensor: Tensor, layout: Layout, node: Node) -> View:
        """A view of `tensor` that lies as `layout` asks. A copy serves later readers too."""
        if not self.views[tensor].lies(layout):
            source, self.views[tensor] = self.views[tensor], self.fresh(tensor)
            self.copy(source, self.views[tensor], node)
        return self.views[tensor]

    def lower(self, node: Node) -> None:
        if isinstance(node.op, Slot):  # its loop has given it a view
            return
        if isinstance(node.op, Loop):
            self.loop(node, node.op)
        elif not node.inputs and not isinstance(node.op, Map | MapReduce):
            self.views[node.outputs[0]] = self.leaf(node.outputs[0])
        elif isinstance(node.op, _VIEW_OPS):
            self.views[node.outputs[0]] = self.view(node)
        elif isinstance(node.op, Concat):
            whole = self.views[node.outputs[0]] = self.wanted[node.outputs[0]]
            for part, cut in zip(node.inputs, node.op.slices(node.inputs), strict=True):
                self.copy(self.views[part], whole.sliced(cut.axis, cut.start, cut.stop), node)
        elif isinstance(node.op, AddToColumns):
            self.add_to_columns(node, node.op.columns)
        elif isinstance(node.op, AddProduct):
            self.add_product(node, node.op.product)
        elif isinstance(node.op, AddTo):
            variable, value = (self.views[tensor] for tensor in node.inputs)
            if value.block is not variable.block:
                self.plan.instructions.append(Instruction(Map(ADD), (variable, value), (variable,)))
        elif isinstance(node.op, Assign):
            self.copy(self.views[node.inputs[1]], self.variable(node.inputs[0]), node)
        else:
            self.kernel(node)

    def add_to_columns(self, node: Node, columns: Sequence[int]) -> None:
        whole = self.views[node.outputs[0]] = self.wanted[node.outputs[0]]
        (x, amounts), last = (self.views[tensor] for tensor in node.inputs), len(whole.shape) - 1
        self.copy(x, whole, node)
        for at, column in enumerate(columns):
            place, amount = whole.sliced(last, column, column + 1), amounts.sliced(last, at, at + 1)
            self.plan.instructions.append(Instruction(Map(ADD), (place, amount), (place,), False, node.origin))

    def add_product(self, node: Node, product: Op) -> None:
        whole = self.views[node.outputs[0]] = self.wanted[node.outputs[0]]
        self.copy(self.views[node.inputs[0]], whole, node)
        factors = tuple(self.laid(tensor, product.reads, node) for tensor in node.inputs[1:])
        self.plan.instructions.append(Instruction(product, factors, (whole,), True, node.origin))

    def leaf(self, tensor: Tensor) -> View:
        op = tensor.node.op
        if isinstance(op, Variable):
            return self.variable(tensor)
        view = self.fresh(tensor, pinned=True)
        if isinstance(op, Input):
            return self.plan.inputs.setdefault(op.name, view)
        assert isinstance(op, Number | Constant)
        with np.errstate(over="ignore"):
            self.plan.constants.append((view, op.array if isinstance(op, Constant) else np.array(op.number, "float32")))
        return view

    def view(self, node: Node) -> View:
        op, source, result = node.op, self.views[node.inputs[0]], node.outputs[0]
        if isinstance(op, Slice):
            return source.sliced(op.axis, op.start, op.stop)
        if isinstance(op, Transpose):
            return source.transposed(op.first, op.second)
        shape = self.sized(result.shape)
        if isinstance(op, Broadcast):
            return source.broadcast(shape, result.axis)
        reshaped = source.reshaped(shape) or self.laid(node.inputs[0], Layout.DENSE, node).reshaped(shape)
        assert reshaped is not None
        return reshaped

    def loop(self, node: Node, op: Loop) -> None:
        """The body works on blocks of its own. Each turn copies its shares in and out, and its next states over."""
        slots, results = op.body.opened()
        firsts, *others = op.parts(node.inputs)
        sequences, constants = ([self.laid(tensor, op.reads, node) for tensor in part] for part in others)
        states, shares = ([self.fresh(slot) for slot in part] for part in op.parts(slots)[:2])
        joined = [self.wanted.get(tensor) or self.fresh(tensor) for tensor in node.outputs[op.states :]]
        self.views.update(zip([*slots, *node.outputs], [*states, *shares, *constants, *states, *joined], strict=True))
        for first, state in zip(firsts, states, strict=True):
            self.copy(self.views[first], state, node)

        body = [Instruction(Take(), (whole,), (share,)) for whole, share in zip(sequences, shares, strict=True)]
        around, self.plan.instructions = self.plan.instructions, body
        places = self.compute(results)
        body += [Instruction(Put(), (y,), (whole,)) for y, whole in zip(places[op.states :], joined, strict=True)]
        for place, state in zip(places, states, strict=False):
            self.copy(place, state, node)
        written = dict.fromkeys(view for instruction in body for view in instruction.outputs)
        around.append(
            Instruction(Repeat(op.order(), tuple(body)), (*sequences, *constants), (*written,), False, node.origin)
        )
        self.plan.instructions = around

    def kernel(self, node: Node) -> None:
        op = node.op
        inputs = [self.laid(tensor, op.reads, node) for tensor in node.inputs]
        if isinstance(op, Map | MapReduce):
            shape = broadcast_shapes(*(tensor.shape for tensor in node.inputs))
            inputs = [view.broadcast(self.sized(shape), symbolic_axis(shape)) for view in inputs]
        outputs = tuple(self.wanted.get(tensor) or self.fresh(tensor) for tensor in node.outputs)
        self.views.update(zip(node.outputs, outputs, strict=True))

        accumulate = bool(self.added.intersection(node.outputs))
        if not accumulate and (self.sums_chunks(node) or isinstance(op, ScatterAdd)):
            assert op.accumulates
            self.plan.instructions.append(Instruction(Map(ZERO), (), outputs, False, node.origin))
            accumulate = True
        self.plan.instructions.append(Instruction(op, tuple(inputs), outputs, accumulate, node.origin))


def lower(
    outputs: Sequence[Tensor], effects: Sequence[Node], capacities: Mapping[Axis, int], chunked: Axis | None
) -> Plan:
    """Instructions whose blocks have no place yet. Sums over the `chunked` axis accumulate, ready to be cut up."""
    lowering = _Lowering(capacities, chunked)
    lowering.plan.outputs = lowering.compute(outputs, effects, pinned=True)
    return lowering.plan
