"""A forward pass, traced once and checked: its weights, and its graph for training, scoring and decoding."""

import copy
import itertools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal

import numpy as np

from uzaleat.engine.classifier import CLASSIFIER, Classifier
from uzaleat.engine.head import TOKEN_IDS, for_picked_tokens, last_matmuls
from uzaleat.engine.legality import check_causal, check_metrics, check_result
from uzaleat.engine.lora import Adapter, adapted
from uzaleat.engine.precomputing import Expression, precomputed, with_expressions
from uzaleat.engine.quantization import Quantized, is_large_matrix, quantization_rule, quantized_as
from uzaleat.engine.state_tuning import is_state, with_first_states
from uzaleat.engine.weights import Holder, Use, Weight, bytes_in, find_uses, find_weights, use_in
from uzaleat.errors import UzaleatError
from uzaleat.graph import TOKENS, ForwardResult, Tensor
from uzaleat.graph.formats import Form
from uzaleat.graph.intervals import Interval
from uzaleat.graph.loops.body import refuse_slots
from uzaleat.graph.loops.lanes import Lanes, Scan
from uzaleat.graph.ops.attention import Attention
from uzaleat.graph.ops.creation import param
from uzaleat.graph.ops.dropout import RandomOp
from uzaleat.graph.ops.elementwise import Elementwise, compute
from uzaleat.graph.ops.experts import OrderByExpert
from uzaleat.graph.ops.leaves import Initial, Input, Number, Parameter, Variable
from uzaleat.graph.ops.quantized import QuantizedGather
from uzaleat.graph.ops.sequence import Positions, traced_context
from uzaleat.graph.ops.training import IS_TRAINING, TRAINING_STEP, Metric, Targets, collecting_metrics, traced_vocab
from uzaleat.graph.ops.updates import assign
from uzaleat.graph.ops.views import Transpose, broadcast_to, is_view, reshape
from uzaleat.graph.rewrite import Rule, merge_repeats, rewrite
from uzaleat.graph.shapes import fixed_size
from uzaleat.graph.tensor import Array, DecodeState, Node, Op, nodes_behind, within
from uzaleat.optimizers.base import Role
from uzaleat.pooling import Pooling

Forward = Callable[[Tensor], ForwardResult]
Result = Literal["logits", "classes", "hidden", "scores"]  # the first two are of the picked tokens, the others of all
FirstState = Literal["zero", "learning", "learned"]  # of the recurrent layers. It learns alone, or else not at all

SCORER = "choice:scorer"
RATE_BESIDE_LORA = 0.2  # for weights that learn whole
# The count of steps is a weight that does not learn, so it goes wherever the others do.
STEPS = Weight("training:step", (1,), Initial(None, 0.0, None, 0.0, False))


@dataclass(frozen=True)
class Additions:
    """What the host adds to a model's own forward pass."""

    adapter: Adapter | None = None
    scorer: bool = False  # from each token's hidden state to a number: at an option's marker, that option's logit
    first_state: FirstState = "zero"
    classifier: Classifier | None = None
    pooling: Pooling | None = None  # which is no part of the graph; the tensors of its Dense modules are `carried`
    carried: Mapping[str, Array] = field(default_factory=dict, compare=False)

    @property
    def freezes(self) -> bool:
        """Whether the model's own weights stay as they are."""
        return bool(self.adapter) or self.first_state == "learning"


def _traced(forward: Forward, vocab: int, context: float) -> tuple[ForwardResult, list[Metric]]:
    """Ids and positions carry their intervals, so that arithmetic which would round them is refused."""
    before = traced_context.set(context), traced_vocab.set(vocab)
    try:
        with collecting_metrics() as metrics:
            return forward(within(TOKEN_IDS.node.op(), Interval(0.0, vocab - 1.0))), metrics
    finally:
        traced_context.reset(before[0])
        traced_vocab.reset(before[1])


def _by_name(metrics: Sequence[Metric]) -> dict[str, Tensor]:
    """Those that share a name are averaged."""
    values: dict[str, list[Tensor]] = {}
    for name, value, _ in metrics:
        values.setdefault(name, []).append(value)
    return {name: sum(parts[1:], parts[0]) / len(parts) for name, parts in values.items()}


def _decided(node: Node, inputs: Sequence[Tensor]) -> Sequence[Tensor] | None:
    """Once `is_training` is a number, so is what follows from it, and a `where` on that keeps only one side."""
    if not isinstance(op := node.op, Elementwise) or not isinstance(first := inputs[0].node.op, Number):
        return None
    numbers = [np.float32(x.node.op.number) for x in inputs if isinstance(x.node.op, Number)]
    if len(numbers) == len(inputs) and node.outputs[0].dtype == "float32":
        return [Number(float(compute(op.formula, *map(np.array, numbers))))()]
    if op.formula == "where" and (side := inputs[1 if first.number else 2]).dtype == "float32":
        return [broadcast_to(side, node.outputs[0].shape)]
    return None


def _hidden_of(result: ForwardResult) -> Tensor | None:
    """What the model names, or else what goes into its head."""
    matmuls = last_matmuls(result.logits)
    hidden = matmuls[0].inputs[0] if result.hidden is None and len(matmuls) == 1 else result.hidden
    return hidden if hidden is not None and hidden.axis and len(hidden.shape) == 2 else None


def _as_read(output: Tensor, result: Result, decodes: bool) -> Tensor:
    """A classifier reads one token of each text, so most of the last layer is spared for the others.

    But the order of a layer's experts is that of all its rows, which cannot then be taken a chunk at a time.
    """
    if result == "classes":
        has_experts = any(isinstance(node.op, OrderByExpert) for node in nodes_behind([output.node]))
        return for_picked_tokens(output, few=not has_experts)
    return for_picked_tokens(output, few=decodes) if result == "logits" else output


def _weights_behind(results: Sequence[Tensor]) -> list[Weight]:
    return find_weights(nodes_behind(x.node for x in results))


class Trace:
    def __init__(
        self,
        forward: Forward,
        vocab: int,
        masked: bool = False,
        additions: Additions | None = None,
        context: float = math.inf,
    ) -> None:
        (result, metrics), additions = _traced(forward, vocab, context), additions or Additions()
        check_result(result, vocab, masked)
        self.vocab, self.masked, self.additions = vocab, masked, additions
        self._results = {"logits": result.logits} | ({} if result.extra_loss is None else {"extra": result.extra_loss})
        self._nodes = nodes_behind(x.node for x in self._results.values())
        refuse_slots(self._nodes)
        check_metrics(metrics, self._nodes)
        self._metrics = _by_name(metrics)
        self.own_weights = self.weights = find_weights(self._nodes)
        own = {weight.name for weight in self.weights}
        if (hidden := _hidden_of(result)) is not None and {w.name for w in _weights_behind([hidden])} <= own:
            self._results["hidden"] = hidden
        self.roles = self._find_roles()
        if additions.adapter:
            self._adapt(additions.adapter)
        if additions.first_state != "zero":
            self._replace_results(with_first_states(self._all_results, [*self._results.values()]))
        if additions.scorer:
            self._add_scorer(RATE_BESIDE_LORA if additions.adapter else 1)
        self.weights = self.weights + [w for w in _weights_behind([*self._results.values()]) if w.name not in own]
        if additions.first_state != "zero":
            tunes = additions.first_state == "learning"
            self._freeze({w.name for w in self.weights if (is_state(w.name) and w.name not in own) != tunes})
        if additions.classifier:
            self._add_classifier(additions.classifier, RATE_BESIDE_LORA if additions.adapter else 1)
        ops = [node.op for node in nodes_behind(x.node for x in self._all_results)]
        self.weights += [STEPS] * (TRAINING_STEP in ops)
        self.targets = list(dict.fromkeys(op for op in ops if isinstance(op, Targets)))
        self.learning_weights = [weight for weight in self.weights if weight.initial.lr]
        self.tensors = {weight.name: Parameter(weight.variable, weight.shape)() for weight in self.weights}
        self.quantized: dict[str, Quantized] = {}
        self._quantized_stand_ins: dict[str, Quantized] = {}
        self._form: Form | None = None

    @property
    def _all_results(self) -> list[Tensor]:
        return [*self._results.values(), *self._metrics.values()]

    @property
    def metric_names(self) -> list[str]:
        return list(self._metrics)

    @property
    def head_weights(self) -> list[Weight]:
        """Those of its own that only the logits need, and not the hidden states."""
        body = {weight.name for weight in _weights_behind([self._results.get("hidden", self._results["logits"])])}
        return [weight for weight in self.own_weights if weight.name not in body]

    def _find_roles(self) -> dict[str, Role]:
        """The weights that are looked up by id, and those of the last matmuls. One that is both is a head."""
        tables = (found[0] for found in map(use_in, self._nodes) if found and found[1] is Use.TABLE)
        heads = (found[0] for found in map(use_in, last_matmuls(self._results["logits"])) if found)
        roles: dict[str, Role] = dict.fromkeys(tables, "embedding")
        return roles | dict.fromkeys(heads, "head")

    def _adapt(self, adapter: Adapter) -> None:
        heads = {name for name, role in self.roles.items() if role == "head"}
        own = set(nodes_behind(x.node for x in self._results.values()))

        def unseen(node: Node, inputs: Sequence[Tensor]) -> Sequence[Tensor] | None:
            """A metric that reads a weight whole gets it as it is stored, and has no say in how it is adapted."""
            if node in own or use_in(node) or isinstance(node.op, Transpose):
                return None
            stored = [
                Variable(f"weights.{op.name}", op.shape)() if isinstance(op := x.node.op, Parameter) else x
                for x in inputs
            ]
            return node.again(stored).outputs

        results = rewrite(self._all_results, [], unseen)[0]
        held = [weight for weight in self.weights if weight.name not in adapter.whole]
        self._replace_results(adapted(results, held, heads, adapter, self.vocab))
        self._freeze({weight.name for weight in held})

    def _replace_results(self, results: Sequence[Tensor]) -> None:
        self._metrics = dict(zip(self._metrics, results[len(self._results) :], strict=True))
        self._results = dict(zip(self._results, results, strict=False))

    def _freeze(self, names: Collection[str]) -> None:
        self.weights = [replace(w, initial=replace(w.initial, lr=0)) if w.name in names else w for w in self.weights]

    def _add_scorer(self, rate: float) -> None:
        width = fixed_size((hidden := self._result("hidden")).shape)
        scorer = param(SCORER, [width, 1], std=0.5 * width**-0.5, lr=rate)
        self._results["scores"] = reshape(hidden @ scorer, [TOKENS])

    def _add_classifier(self, classifier: Classifier, rate: float) -> None:
        """The head for tokens has no part in it, and so needs no gradient and no state of the optimiser's."""
        self._results["classes"] = classes = classifier.logits(self._result("hidden"), rate)
        self._freeze({weight.name for weight in self.head_weights})
        known = {weight.name for weight in self.weights}
        self.weights = self.weights + [weight for weight in _weights_behind([classes]) if weight.name not in known]
        self.roles[CLASSIFIER] = "head"

    def _result(self, name: str) -> Tensor:
        if name not in self._results:
            raise UzaleatError(
                "this model has no hidden states; its forward pass must return `hidden`, of shape [tokens, width], "
                "from the weights that its logits use"
            )
        if name == "hidden":
            check_causal(self._results[name], self.masked)
        return self._results[name]

    def quantized_as(self, form: Form | None) -> "Trace":
        """With the model's own matrices in that form, as far as their uses allow. They cannot learn then.

        A matrix that is an expression of weights takes that form too, and so do the weights that it is made from.
        But bf16 must lose nothing of a checkpoint's, so there it stays in fp32 unless it is only a view of a weight.
        """
        trace = self.keeping_whole(self.quantized)
        trace._form, trace._quantized_stand_ins = form, {}
        vars(trace).pop("_inference", None)
        results, stand_ins = trace._inference
        uses = find_uses([*self._results.values()])
        inferring = {name.removeprefix("weights."): found for name, found in find_uses([*results.values()]).items()}
        for weight, value in stand_ins.items():
            if (
                form
                and value.dtype == "float32"
                and (held := quantized_as(form, weight, inferring[weight.name], self.vocab))
            ):
                if form != "bf16" or all(is_view(node) for node in nodes_behind([value.node]) if node.inputs):
                    trace._quantized_stand_ins[weight.name] = held
                uses |= {one.name.removeprefix("weights."): inferring[weight.name] for one in _weights_behind([value])}
        uses |= inferring
        forms = {w.name: form and quantized_as(form, w, uses[w.name], self.vocab) for w in self.own_weights}
        whole = self.additions.adapter.whole if self.additions.adapter else []
        trace.quantized = {name: quantized for name, quantized in forms.items() if quantized and name not in whole}
        return trace

    def quantized_in(self, forms: Mapping[str, Form]) -> "Trace":
        """With each of those matrices in a form of its own, as far as its uses allow. Expressions stay in fp32."""
        trace = self.quantized_as(None) if self._form else self.keeping_whole(self.quantized)
        trace.quantized = {
            name: replace(held, form=forms[name]) for name, held in trace.matrices.items() if name in forms
        }
        return trace

    @property
    def matrices(self) -> dict[str, Quantized]:
        """Those of its own weights that are only multiplied by or looked up in, and how each would lie in bf16."""
        uses, whole = (
            find_uses([*self._results.values()]),
            self.additions.adapter.whole if self.additions.adapter else [],
        )
        found = {w.name: quantized_as("bf16", w, uses[w.name], self.vocab) for w in self.own_weights}
        return {name: held for name, held in found.items() if held and name not in whole}

    def keeping_whole(self, names: Collection[str]) -> "Trace":
        """With those weights in fp32."""
        trace = copy.copy(self)
        for name in ("expressions", "streamable"):
            vars(trace).pop(name, None)
        trace.quantized = {name: held for name, held in self.quantized.items() if name not in names}
        return trace

    @property
    def is_quantized(self) -> bool:
        """Whether most of its numbers are held as integers of 8 bits or fewer."""
        held = (one.rows * one.columns for one in self.quantized.values() if not one.layout.format.is_float)
        return 2 * sum(held) > sum(math.prod(weight.shape) for weight in self.weights)

    @property
    def left_whole(self) -> list[str]:
        """The names of its own large matrices that are not quantized."""
        return [w.name for w in self.own_weights if is_large_matrix(w.shape) and w.name not in self.quantized]

    def with_frozen(self, names: Collection[str]) -> "Trace":
        """With the weights of those names held still."""
        trace = copy.copy(self)
        trace._freeze(names)
        trace.learning_weights = [weight for weight in trace.weights if weight.initial.lr]
        return trace

    def holders(self, weight: Weight) -> list[Holder]:
        """The variables that hold a weight."""
        quantized = self.quantized.get(weight.name)
        return list(quantized.holders(weight.name).values()) if quantized else [Holder(weight.variable, weight.shape)]

    def _has(self, *kinds: type[Op]) -> bool:
        return any(isinstance(node.op, kinds) and node.outputs[0].axis for node in self._nodes)

    @property
    def has_scan(self) -> bool:
        """Then its plans need lanes."""
        return self._has(Scan)

    @property
    def shares_prefixes(self) -> bool:
        """Whether a token's activations in training follow from the tokens up to it, and need no lanes."""
        ops = (node.op for node in nodes_behind(x.node for x in self._all_results))
        return not (self.masked or any(isinstance(op, RandomOp | Scan) or op.looks_ahead for op in ops))

    @property
    def is_bounded(self) -> bool:
        """Whether it needs to know where a token stands, and so cannot read past its context."""
        return self._has(Attention, Positions)

    def _variant(self, results: Sequence[Tensor], training: bool, change: Rule) -> list[Tensor]:
        """With values for what the model asks of its training, and one node for each weight."""

        def rule(node: Node, inputs: Sequence[Tensor]) -> Sequence[Tensor] | None:
            if isinstance(node.op, Parameter):
                return [self.tensors[node.op.name]]
            if node.op == TRAINING_STEP:
                return [reshape(self.tensors[STEPS.name], [])]
            return (
                [Number(float(training))()]
                if node.op == IS_TRAINING
                else _decided(node, inputs) or change(node, inputs)
            )

        return rewrite(results, [], rule)[0]

    def _held(self, results: list[Tensor], effects: list[Node], training: bool) -> tuple[list[Tensor], list[Node]]:
        quantized = self.quantized | self._quantized_stand_ins
        return rewrite(results, effects, quantization_rule(quantized, training)) if quantized else (results, effects)

    @cached_property
    def _inference(self) -> tuple[dict[str, Tensor], dict[Weight, Tensor]]:
        """The results outside training, and the expressions of weights for which they have stand-ins."""

        def steady(node: Node, inputs: Sequence[Tensor]) -> Sequence[Tensor] | None:
            found = node.op.for_inference(inputs, None) if isinstance(node.op, RandomOp) else None
            return None if found is None else [found]

        wanted = {name: result for name, result in self._results.items() if name != "extra"}
        results, _ = rewrite(self._variant([*wanted.values()], False, steady), [], merge_repeats())
        results, stand_ins = precomputed(results, quantizes=bool(self._form))
        return dict(zip(wanted, results, strict=True)), stand_ins

    @cached_property
    def expressions(self) -> list[Expression]:
        """What is computed once for each state of the weights."""
        stand_ins, found = self._inference[1], []
        for weight, value in zip(stand_ins, self._held([*stand_ins.values()], [], training=True)[0], strict=True):
            held = self._quantized_stand_ins.get(weight.name)
            holders = (
                [*held.holders(weight.name).values()] if held else [Holder(weight.variable, weight.shape, value.dtype)]
            )
            found.append(Expression(value, stand_ins[weight], holders, held))
        return found

    @cached_property
    def streamable(self) -> list[list[Holder]]:
        """The panel parts of each quantized matrix that is only multiplied by, or looked up by token; largest first."""
        results = [x for x in self.for_training() if x is not None] + [one.value for one in self.expressions]
        lookups = (node for node in nodes_behind(x.node for x in results) if isinstance(node.op, QuantizedGather))
        needed = {node.inputs[1].node.op for node in lookups if not isinstance(node.inputs[0].node.op, Input)}
        matrices = [
            [held.holders(name)[part] for part in held.layout.panel_parts] for name, held in self.quantized.items()
        ]
        return sorted((parts for parts in matrices if Variable(*parts[0]) not in needed), key=bytes_in, reverse=True)

    def for_training(
        self, lanes: Lanes | None = None, result: Result = "logits"
    ) -> tuple[Tensor, Tensor | None, *tuple[Tensor, ...]]:
        """The result, the model's extra loss, and then its metrics."""
        results = [self._result(result), *([self._results["extra"]] if "extra" in self._results else [])]
        everything = [*results, *self._metrics.values()]
        # The draws of metrics are numbered last, so that they change no other.
        nodes = dict.fromkeys(node for part in (results, everything) for node in nodes_behind(x.node for x in part))
        salts = dict(zip((node for node in nodes if isinstance(node.op, RandomOp)), itertools.count()))

        def change(node: Node, inputs: Sequence[Tensor]) -> Sequence[Tensor] | None:
            if isinstance(node.op, Scan) and lanes:
                return node.op.laid(inputs, lanes)[0]
            return [replace(node.op, salt=salts[node])(*inputs)] if isinstance(node.op, RandomOp) else None

        first, *others = self._variant(everything, True, change)
        first = _as_read(first, result, decodes=False)
        first, *others = self._held([first, *others], [], training=True)[0]
        return first, others.pop(0) if len(results) > 1 else None, *others

    def for_inference(self, lanes: Lanes | None = None, result: Result = "logits") -> Tensor:
        return self.for_decoding(None, lanes, result)[0]

    def for_decoding(
        self, state: DecodeState | None, lanes: Lanes | None, result: Result = "logits"
    ) -> tuple[Tensor, list[Node]]:
        """The result, with sequence ops that keep their state, and the effects that store it. A slot is a lane."""
        effects: list[Node] = []

        def change(node: Node, inputs: Sequence[Tensor]) -> Sequence[Tensor] | None:
            if isinstance(op := node.op, Scan) and lanes:
                held = [state.kept(first.shape) for first in inputs[: op.states]] if state else []
                outputs, lasts = op.laid(inputs, lanes, held)
                effects.extend(assign(held, lasts) if held else [])
                return outputs
            replacement = op.for_inference(inputs, state)
            return None if replacement is None else [replacement]

        self._result(result)  # which refuses one that the model lacks
        (output,), _ = rewrite([self._inference[0][result]], [], change)
        output = _as_read(output, result, decodes=state is not None)
        (output,), stores = with_expressions(*self._held([output], effects, training=False), self.expressions)
        return output, stores
