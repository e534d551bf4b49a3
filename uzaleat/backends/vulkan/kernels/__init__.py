"""How each op is put to its shaders."""

from collections.abc import Callable, Iterator
from typing import Any

from uzaleat.backends.vulkan.folding import FoldedNormalizeGrad, RoundingMatmul
from uzaleat.backends.vulkan.kernels import (
    attention,
    batched,
    experts,
    fused_programs,
    indexing,
    linear_attention,
    loops,
    matmul,
    packed,
    packs,
    rows,
    sequence,
    updates,
    wkv7,
)
from uzaleat.backends.vulkan.launch import Launch, Setting
from uzaleat.backends.vulkan.pauses import pause
from uzaleat.graph.fusion import Map, MapReduce, MapSum
from uzaleat.graph.int8 import Int8Matmul
from uzaleat.graph.loops.kernels import MapLoop, Put, Take
from uzaleat.graph.ops.attention import Attention, AttentionGrad, CachedAttention
from uzaleat.graph.ops.convolution import CausalConv, Shift
from uzaleat.graph.ops.cumsum import Cumsum
from uzaleat.graph.ops.dropout import Dropout, Noise
from uzaleat.graph.ops.experts import ExpertContract, ExpertMatmul, OrderByExpert
from uzaleat.graph.ops.indexing import Gather, ScatterAdd
from uzaleat.graph.ops.linear_attention import LinearAttention
from uzaleat.graph.ops.loss import CrossEntropy, CrossEntropyGrad
from uzaleat.graph.ops.matmul import BatchedMatmul, Contract, Matmul
from uzaleat.graph.ops.norms import Normalize, NormalizeGrad
from uzaleat.graph.ops.quantized import Quantize, QuantizedGather, QuantizedMatmul
from uzaleat.graph.ops.quantized_adamw import QuantizedAdamW
from uzaleat.graph.ops.selection import TopK
from uzaleat.graph.ops.sequence import Positions, Rotate
from uzaleat.graph.ops.updates import AdamW
from uzaleat.graph.ops.wkv7 import Wkv7
from uzaleat.graph.packs.call import PackCall, PackRecurrence
from uzaleat.graph.plan import Instruction, Pause
from uzaleat.graph.tensor import Op

KERNELS: dict[type[Op], Callable[[Any, Instruction, Setting], Iterator[Launch]]] = {
    Map: fused_programs.map_,
    MapReduce: fused_programs.map_reduce,
    MapSum: fused_programs.map_reduce,
    MapLoop: loops.map_loop,
    Take: loops.share,
    Put: loops.share,
    Matmul: matmul.matmul,
    Contract: matmul.contract,
    BatchedMatmul: batched.batched_matmul,
    Cumsum: batched.cumsum,
    Quantize: packed.quantize,
    QuantizedMatmul: packed.packed_matmul,
    Int8Matmul: packed.packed_matmul,
    RoundingMatmul: packed.packed_matmul,
    QuantizedGather: packed.packed_gather,
    TopK: experts.top_k,
    OrderByExpert: experts.order_by_expert,
    ExpertMatmul: experts.product,
    ExpertContract: experts.product,
    Gather: indexing.gather,
    ScatterAdd: indexing.scatter_add,
    Positions: indexing.positions,
    Attention: attention.attention,
    AttentionGrad: attention.attention_grad,
    CachedAttention: attention.cached_attention,
    Shift: sequence.shift,
    CausalConv: sequence.causal_conv,
    LinearAttention: linear_attention.linear_attention,
    Wkv7: wkv7.wkv7,
    Normalize: rows.normalize,
    NormalizeGrad: rows.normalize_grad,
    FoldedNormalizeGrad: rows.normalize_grad,
    Rotate: sequence.rotate,
    Dropout: rows.dropout,
    Noise: rows.noise,
    PackCall: packs.pack_op,
    PackRecurrence: packs.pack_op,
    Pause: pause,
    CrossEntropy: rows.cross_entropy,
    CrossEntropyGrad: rows.cross_entropy_grad,
    AdamW: updates.adamw,
    QuantizedAdamW: updates.packed_adamw,
}
