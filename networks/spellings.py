"""MXNet's many spellings of an operator, as the few kinds of node that the engines run."""

import math
import re
from typing import Any

from facemill.errors import FacemillError
from facemill.networks.graph import BINARY, INPUT, OPERATORS, Node

Attributes = dict[str, str]

# Spellings of one node, with any attributes that the spelling implies.
ALIASES: dict[str, tuple[str, Attributes]] = {
    **{name: ("elemwise_add", {}) for name in ("_Plus", "_plus", "_add")},
    **{name: ("broadcast_mul", {}) for name in ("_Mul", "_mul", "elemwise_mul")},
    **{name: ("_copy", {}) for name in ("identity", "Cast", "cast", "amp_cast", "BlockGrad", "stop_gradient")},
    **{name: ("Activation", {"act_type": name}) for name in ("relu", "sigmoid", "tanh")},
    **{name: ("BatchNorm", {}) for name in ("BatchNorm_v1", "CuDNNBatchNorm", "_contrib_SyncBatchNorm")},
    **{f"_{name.title()}Scalar": (f"_{name}_scalar", {}) for name in ("plus", "minus", "mul", "div")},
    **{name.lower(): (name, {}) for name in ("Flatten", "Reshape", "Concat")},
    "broadcast_plus": ("broadcast_add", {}),
    "negative": ("_mul_scalar", {"scalar": "-1"}),
    "Convolution_v1": ("Convolution", {}),
    "Pooling_v1": ("Pooling", {}),
    "_contrib_AdaptiveAvgPooling2D": ("Pooling", {"global_pool": "True", "pool_type": "avg"}),
}
# Attributes that change the mathematics, and the values of them that Facemill implements.
ACCEPTED = {
    "act_type": ("relu", "sigmoid", "tanh", "prelu", "leaky"),
    "pool_type": ("max", "avg"),
    "pooling_convention": ("valid", "full"),
    "output_size": ("1", "(1, 1)", "(1,1)"),
    "layout": ("NCHW",),
    "axis": ("1",),
    "dim": ("1",),
    "mode": ("instance", "training"),
    "reverse": ("False", "0"),
}
LEAST = {"kernel": 1, "stride": 1, "dilate": 1, "pad": 0, "num_group": 1, "eps": 0, "momentum": 0, "p": 0}
LARGEST_WINDOW = 4096  # of a kernel, stride, dilation or padding
IMAGE_AXES = 4  # with the batch axis


def whole_numbers(text: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"-?\d+", text)))


def _typed(text: str, default: Any) -> Any:
    if isinstance(default, bool):
        return text.lower() in ("true", "1")
    if isinstance(default, tuple):
        return whole_numbers(text)
    return type(default)(text)


def _out_of_range(node: Node) -> str | None:
    """The first attribute whose value MXNet itself would not take, or that no face model has."""
    attrs = node.attrs
    for key, value in attrs.items():
        if isinstance(value, float) and math.isnan(value):
            return key
        if key in LEAST and isinstance(value, tuple):
            if len(value) != 2 or not all(LEAST[key] <= each <= LARGEST_WINDOW for each in value):
                return key
        elif key in LEAST and value < LEAST[key]:
            return key
    if "act_type" in attrs and (node.op == "LeakyReLU") != (attrs["act_type"] in ("prelu", "leaky")):
        return "act_type"
    if node.op == "clip" and attrs["a_min"] > attrs["a_max"]:
        return "a_max"
    return "p" if attrs.get("p", 0) > 1 else None


def _takes(node: Node) -> bool:
    """Whether the node has the inputs and weights that its kind needs."""
    if node.op == "BatchNorm":
        params = 4
    elif "no_bias" in node.attrs:
        params = 1 if node.attrs["no_bias"] else 2
    else:
        params = int(node.is_prelu)
    if node.op == "Concat":
        return bool(node.inputs) and not node.params
    return len(node.params) == params and len(node.inputs) == (2 if node.op in BINARY else 1)


class _Unsupported(Exception):
    """The message completes "Facemill cannot run the operator X"."""


class Translator:
    """Collects the nodes that a file's operators come to."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self._axes = {INPUT: IMAGE_AXES}  # of each value so far
        self._pixels = {INPUT}  # the values that are still the image, at most scaled

    def unused(self, name: str, number: int) -> str:
        while name in self._axes:
            name = f"{name}_{number}"
        return name

    def add(
        self,
        spelling: str,
        name: str,
        inputs: tuple[str, ...],
        params: tuple[str, ...],
        attrs: Attributes,
        frozen: bool,
    ) -> str:
        """Add an operator, and return the name of its output."""
        try:
            if not inputs:
                raise _Unsupported(f" on these inputs: {', '.join(params)}")
            if params or not self._composed(spelling, name, inputs, attrs):
                op, implied = ALIASES.get(spelling, (spelling, {}))
                self._single(op, name, inputs, params, attrs | implied, frozen)
        except _Unsupported as error:
            raise FacemillError(f"Facemill cannot run the operator {spelling} (node {name!r}){error}") from None
        return self.nodes[-1].name

    def _composed(self, spelling: str, name: str, inputs: tuple[str, ...], attrs: Attributes) -> bool:
        """Add an operator that has no node of its own kind. False if `spelling` is not one of those."""
        match spelling:
            case "_maximum_scalar" | "_MaximumScalar":
                self._emit("clip", name, inputs, a_min=float(attrs["scalar"]), a_max=math.inf)
            case "_minimum_scalar" | "_MinimumScalar":
                self._emit("clip", name, inputs, a_min=-math.inf, a_max=float(attrs["scalar"]))
            case "add_n" | "ElementWiseSum":
                total, *terms = inputs
                for term in terms[:-1]:
                    total = self._emit("elemwise_add", f"{name}_sum", (total, term))
                self._emit("elemwise_add" if terms else "_copy", name, (total, *terms[-1:]))
            case "elemwise_sub" | "_Minus" | "_minus" | "_sub" | "broadcast_sub" | "broadcast_minus":
                negated = self._emit("_mul_scalar", f"{name}_negated", inputs[1:], scalar=-1.0)
                self._emit("broadcast_add", name, (inputs[0], negated))
            case "_rminus_scalar" | "_RMinusScalar":
                negated = self._emit("_mul_scalar", f"{name}_negated", inputs, scalar=-1.0)
                self._emit("_plus_scalar", name, (negated,), scalar=float(attrs["scalar"]))
            case "expand_dims":
                self._expand_dims(name, inputs, int(attrs["axis"]))
            case _:
                return False
        return True

    def _expand_dims(self, name: str, inputs: tuple[str, ...], axis: int) -> None:
        axes = self._axes[inputs[0]]
        if inputs[0] in self._pixels and axis in (1, -3):  # grey images that come without a channel axis
            self._emit("_copy", name, inputs)
            return
        place = axis if axis >= 0 else axis + axes + 1
        # A Reshape keeps the axes before the new one, and can work out the size of one axis after it.
        if not (0 < place <= axes < IMAGE_AXES and axes - place <= 1):
            raise _Unsupported(f" with axis={axis} on {axes} axes")
        kept, rest = (0,) * place, (-1,) * (axes - place)
        self._emit("Reshape", name, inputs, shape=(*kept, 1, *rest))

    def _single(
        self, op: str, name: str, inputs: tuple[str, ...], params: tuple[str, ...], attrs: Attributes, frozen: bool
    ) -> None:
        if op not in OPERATORS:
            raise _Unsupported
        for key, accepted in ACCEPTED.items():
            if attrs.get(key, accepted[0]) not in accepted:
                raise _Unsupported(f" with {key}={attrs[key]:.80}")
        if op == "BatchNorm" and len(params) == 2:  # before MXNet 0.9 the statistics were not listed
            params += (f"{name}_moving_mean", f"{name}_moving_var")
        typed = {key: _typed(attrs[key], default) for key, default in OPERATORS[op].items() if key in attrs}
        if typed.get("global_pool"):  # it has no window, whatever the file says
            typed = {key: value for key, value in typed.items() if key not in ("kernel", "stride", "pad")}
        self._keep(Node(op, name, inputs, params, typed, frozen))

    def _emit(self, op: str, name: str, inputs: tuple[str, ...], **attrs: Any) -> str:
        self._keep(Node(op, self.unused(name, len(self.nodes)), inputs, attrs=attrs))
        return self.nodes[-1].name

    def _keep(self, node: Node) -> None:
        if not _takes(node):
            raise _Unsupported(f" on these inputs: {', '.join(node.inputs + node.params)}")
        if key := _out_of_range(node):
            raise _Unsupported(f" with {key}={node.attrs[key]!s:.80}")
        if node.op == "Reshape":
            self._axes[node.name] = len(node.attrs["shape"])
        else:
            self._axes[node.name] = 2 if node.op in ("Flatten", "FullyConnected") else self._axes[node.inputs[0]]
        if node.inputs[0] in self._pixels and (node.op == "_copy" or "scalar" in node.attrs):
            self._pixels.add(node.name)
        self.nodes.append(node)
