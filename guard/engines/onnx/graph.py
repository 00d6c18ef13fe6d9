"""Writing a Llama-style decoder as an ONNX graph with fused attention.

The graph knows nothing of probes or interventions. It returns every block's output, and each
block has a switch, so a pass can stop at any block and go on from an edited output.

inputs   hidden [sequences, tokens, width], switches [layers], logit_rows [rows],
         last_positions [sequences], longest [], and `cache_names`' buffers
outputs  states [layers * sequences, tokens, width], logits [rows, vocabulary], and the buffers
"""

from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from numpy.typing import NDArray
from onnx import GraphProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from guard.core.arrays import Floats

FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
GRAPH = "graph.onnx"
EMBEDDINGS = "embeddings.npy"  # mapped into memory, so only the rows in use are ever read

_WEIGHTS = "weights.bin"
_RUNTIME = "com.microsoft"
_INT8_BLOCK = 32  # weights that share a scale; the runtime scales activations the same way
_PAGE = 4096


def cache_names(layers: int) -> list[tuple[str, str]]:
    """The input and the output of each buffer [sequences, heads, capacity, head width]."""
    parts = [f"{part}.{layer}" for layer in range(layers) for part in ("keys", "values")]
    return [(f"past.{part}", f"present.{part}") for part in parts]


def head_width(config: Any) -> int:
    return int(getattr(config, "head_dim", 0) or config.hidden_size // config.num_attention_heads)


def write_graph(model: Any, folder: Path, *, int8: bool) -> None:
    np.save(folder / EMBEDDINGS, model.get_input_embeddings().weight.numpy())
    with (folder / _WEIGHTS).open("wb") as weights:
        graph = _decoder(_Scope("decoder", weights, int8), model)
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid(_RUNTIME, 1)]
    whole = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    (folder / GRAPH).write_bytes(whole.SerializeToString())


def _decoder(scope: "_Scope", model: Any) -> GraphProto:
    decoder, width = model.get_decoder(), model.config.hidden_size
    layers = len(decoder.layers)
    buffers = cache_names(layers)
    rotations = [scope.constant(table) for table in _rotations(model)]
    switches = scope.nodes("Split", ["switches"], layers, num_outputs=layers)
    states = ["hidden"]
    for layer, block in enumerate(decoder.layers):
        past, present = zip(*buffers[2 * layer : 2 * layer + 2], strict=True)
        on, off = scope.branch(f"block.{layer}"), scope.branch(f"skip.{layer}")
        ran = _block(on, block, states[-1], [*past, "last_positions", "longest", *rotations])
        skipped = [off.node("Identity", [name]) for name in (states[-1], *past)]
        states.append(f"state.{layer}")
        branches = {"then_branch": on.graph(ran), "else_branch": off.graph(skipped)}
        scope.add("If", [switches[layer]], [states[-1], *present], **branches)
    scope.add("Concat", states[1:], ["states"], axis=0)
    rows = scope.node("Gather", [scope.reshape(states[-1], -1, width), "logit_rows"])
    scope.add("Identity", [scope.linear(scope.norm(rows, decoder.norm), model.lm_head)], ["logits"])
    inputs = [
        helper.make_tensor_value_info("hidden", TensorProto.FLOAT, ["sequences", "tokens", width]),
        helper.make_tensor_value_info("switches", TensorProto.BOOL, [layers]),
        helper.make_tensor_value_info("logit_rows", TensorProto.INT64, ["rows"]),
        helper.make_tensor_value_info("last_positions", TensorProto.INT32, ["sequences"]),
        helper.make_tensor_value_info("longest", TensorProto.INT32, []),
        *(_floats(past) for past, _ in buffers),
    ]
    graph = scope.graph(["states", "logits", *(present for _, present in buffers)])
    graph.input.extend(inputs)
    graph.initializer.extend(scope.constants)
    return graph


def _block(scope: "_Scope", block: Any, hidden: str, context: list[str]) -> list[str]:
    """The block's output, and its keys and values."""
    mlp, norm = block.mlp, block.post_attention_layernorm
    normed = scope.norm(hidden, block.input_layernorm)
    attended, keys, values = _attention(scope, block.self_attn, normed, context)
    normed, residual = scope.name(), scope.name()
    scope.add(
        "SkipSimplifiedLayerNormalization",
        [attended, hidden, scope.constant(norm.weight.numpy())],
        [normed, "", "", residual],
        domain=_RUNTIME,
        epsilon=norm.variance_epsilon,
    )
    both = scope.linear(normed, mlp.gate_proj, mlp.up_proj)
    gate, up = scope.nodes("Split", [both], 2, axis=-1, num_outputs=2)
    silu = scope.node("QuickGelu", [gate], domain=_RUNTIME, alpha=1.0)
    update = scope.linear(scope.node("Mul", [silu, up]), mlp.down_proj)
    return [scope.node("Add", [residual, update]), keys, values]


def _attention(scope: "_Scope", attention: Any, normed: str, context: list[str]) -> list[str]:
    config = attention.config
    projections = attention.q_proj, attention.k_proj, attention.v_proj
    qkv = [scope.linear(normed, *projections), "", ""]  # the operator takes them packed in one
    if hasattr(attention, "q_norm"):
        sizes = scope.constant(np.array([p.out_features for p in projections]))
        qkv = scope.nodes("Split", [qkv[0], sizes], 3, axis=-1)
        for index, norm in enumerate((attention.q_norm, attention.k_norm)):
            by_head = scope.reshape(qkv[index], 0, -1, attention.head_dim)
            size = projections[index].out_features
            qkv[index] = scope.reshape(scope.norm(by_head, norm), 0, -1, size)
    window = getattr(config if config.model_type == "mistral" else attention, "sliding_window", 0)
    attended, keys, values = scope.nodes(
        "GroupQueryAttention",
        [*qkv, *context],
        3,
        domain=_RUNTIME,
        num_heads=config.num_attention_heads,
        kv_num_heads=config.num_key_value_heads,
        scale=attention.scaling,
        local_window_size=window or -1,
        do_rotary=1,
    )
    return [scope.linear(attended, attention.o_proj), keys, values]


def _rotations(model: Any) -> list[Floats]:
    """The model's own cosines and sines [positions, head width / 2], however it scales them."""
    positions = torch.arange(model.config.max_position_embeddings)[None]
    tables = model.get_decoder().rotary_emb(torch.empty(0), positions)
    return [table[0].chunk(2, dim=-1)[0].numpy() for table in tables]


def _quantize(weight: Floats) -> tuple[NDArray[np.uint8], Floats]:
    """Weight [outputs, inputs] as blocks of bytes around 128, and each block's scale."""
    padded = np.pad(weight, [(0, 0), (0, -weight.shape[1] % _INT8_BLOCK)])
    blocks = padded.reshape(len(weight), -1, _INT8_BLOCK)
    scales = np.abs(blocks).max(axis=2, keepdims=True) / 127
    levels = np.rint(blocks / np.where(scales > 0, scales, 1))
    return (levels + 128).astype(np.uint8), scales[:, :, 0]


def _floats(name: str) -> ValueInfoProto:
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, None)


class _Scope:
    """A graph or a branch in the making. Weights go straight to the file."""

    def __init__(self, title: str, weights: BinaryIO, int8: bool) -> None:
        self._title = title
        self._weights = weights
        self._int8 = int8
        self._names = 0
        self._nodes: list[NodeProto] = []
        self.constants: list[TensorProto] = []

    def branch(self, title: str) -> "_Scope":
        """Its constants are kept outside it, or the runtime would hold each weight twice."""
        branch = _Scope(title, self._weights, self._int8)
        branch.constants = self.constants
        return branch

    def graph(self, outputs: list[str]) -> GraphProto:
        return helper.make_graph(self._nodes, self._title, [], [*map(_floats, outputs)])

    def name(self) -> str:
        self._names += 1
        return f"{self._title}/{self._names}"

    def add(self, operator: str, inputs: list[str], outputs: list[str], **options: Any) -> None:
        self._nodes.append(helper.make_node(operator, inputs, outputs, self.name(), **options))

    def nodes(self, operator: str, inputs: list[str], count: int, **options: Any) -> list[str]:
        outputs = [self.name() for _ in range(count)]
        self.add(operator, inputs, outputs, **options)
        return outputs

    def node(self, operator: str, inputs: list[str], **options: Any) -> str:
        return self.nodes(operator, inputs, 1, **options)[0]

    def constant(self, array: NDArray[Any]) -> str:
        name = self.name()
        if array.nbytes < _PAGE:
            self.constants.append(numpy_helper.from_array(array, name))
            return name
        offset = self._weights.seek(-self._weights.tell() % _PAGE, 1)
        length = self._weights.write(np.ascontiguousarray(array).data)
        kind = helper.np_dtype_to_tensor_dtype(array.dtype)
        tensor = TensorProto(name=name, dims=array.shape, data_type=kind)
        tensor.data_location = TensorProto.EXTERNAL
        for key, value in {"location": _WEIGHTS, "offset": offset, "length": length}.items():
            tensor.external_data.add(key=key, value=str(value))
        self.constants.append(tensor)
        return name

    def reshape(self, value: str, *shape: int) -> str:
        return self.node("Reshape", [value, self.constant(np.array(shape))])

    def norm(self, value: str, norm: Any) -> str:
        inputs = [value, self.constant(norm.weight.numpy())]
        return self.node("SimplifiedLayerNormalization", inputs, epsilon=norm.variance_epsilon)

    def linear(self, value: str, *layers: Any) -> str:
        """Several linear layers on one input as one product, their outputs side by side."""
        weight = np.concatenate([layer.weight.numpy() for layer in layers])
        if self._int8:
            product = self.node(
                "MatMulNBits",
                [value, *map(self.constant, _quantize(weight))],
                domain=_RUNTIME,
                N=weight.shape[0],
                K=weight.shape[1],
                bits=8,
                block_size=_INT8_BLOCK,
                accuracy_level=4,  # multiply in int8 too
            )
        else:
            product = self.node("MatMul", [value, self.constant(weight.T)])
        if layers[0].bias is None:
            return product
        bias = np.concatenate([layer.bias.numpy() for layer in layers])
        return self.node("Add", [product, self.constant(bias)])
