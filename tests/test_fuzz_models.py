"""Damaged model and protocol files either work or raise FacemillError.

FACEMILL_FUZZ_ROUNDS multiplies the number of cases, for a long run under a memory cap (`ulimit -v`).
"""

import contextlib
import json
import os
import random
from dataclasses import replace

import numpy as np
import onnx
import pytest
from support import pictures
from test_networks import save_zoo, spelled, zoo

import facemill
from facemill import FacemillError
from facemill.engines import torch_weights
from facemill.evaluation.models import ModelSource
from facemill.evaluation.templates import read_protocol, score_pairs
from facemill.networks import backbones
from facemill.networks.checkpoint import load_model, save_model
from facemill.networks.graph import OPERATORS
from facemill.networks.onnx_export import to_onnx
from facemill.networks.params import read_params, write_params
from facemill.networks.pixels import Convention, input_layers
from facemill.networks.their_keys import iresnet_keys

ROUNDS = int(os.environ.get("FACEMILL_FUZZ_ROUNDS", "1"))
NUMBERS = [0, 1, -1, 2, 3, 7, 255, 4096, 2**31 - 1, 2**32 - 1, 2**40, 2**63 - 1, -(2**63)]
WORDS = [
    "",
    "nan",
    "inf",
    "-inf",
    "1e999",
    "9" * 5000,
    "0.5",
    "True",
    "None",
    "data",
    "fc1",
    "null",
    "\0",
    "é",
    "\ud800",
]
WINDOWS = ["(0, 0)", "(1,)", "(-1, -1)", "(1, 1, 1)", "(99, 99)", "(4000, 4000)", "(0, -1)", "(0, 0, -2)", "(2, 5)"]
OPS = [*OPERATORS, "null", "add_n", "expand_dims", "_maximum_scalar", "elemwise_sub", "SoftmaxOutput"]
PROTOCOL = {
    "name_5pts_score": "".join(f"{n}.jpg 38 51 73.5 51 56 71 41 92 70 92.5 0.{n}\n" for n in range(1, 5)),
    "face_tid_mid": "1.jpg 10 1\n2.jpg 10 1\n3.jpg 20 2\n4.jpg 30 3\n",
    "template_pair_label": "10 20 1\n10 30 0\n20 30 0\n",
}


def cases(count):
    """A seeded source of chance for each case. A failure's captured output ends with its seed."""
    for seed in range(count * ROUNDS):
        print(seed)
        yield random.Random(seed)


def damaged_bytes(data, chance, reach=None):
    data = bytearray(data)
    for _ in range(chance.randint(1, 3)):
        at = chance.randrange(min(len(data), reach or len(data)) + 1)
        number = chance.choice(NUMBERS).to_bytes(8, "little", signed=True)[: chance.choice([1, 4, 8])]
        match chance.randrange(6):
            case 0:
                del data[at : at + chance.choice([1, 8, len(data)])]
            case 1:
                data[at:at] = chance.randbytes(chance.randint(1, 8))
            case 2:
                data[at : at + 1] = chance.randbytes(1)
            case _:
                data[at : at + len(number)] = number
    return bytes(data)


def damaged_symbol(text, chance):
    document = json.loads(text)
    nodes = document["nodes"]
    odd = chance.choice([*NUMBERS, *WORDS, None, [], {}, [[]], 1.5])
    node = chance.choice([each for each in nodes if each["inputs"]])
    match chance.randrange(8):
        case 0:
            node["op"] = chance.choice(OPS)
        case 1:
            chance.choice(node["inputs"])[0] = chance.choice([odd, chance.randrange(len(nodes))])
        case 2:
            node["inputs"] = chance.choices(node["inputs"], k=chance.randrange(4))
        case 3:
            chance.choice(nodes)[chance.choice(["op", "name", "inputs", "attrs"])] = odd
        case 4:
            chance.choice(nodes)["name"] = chance.choice(nodes)["name"]
        case 5:
            document["heads"] = [[chance.choice([odd, chance.randrange(len(nodes))])]]
            nodes[0]["attrs"] = {"__image_size__": chance.choice([*WINDOWS, "(112, 96)"])}
        case _:
            key = chance.choice([*node.get("attrs", {}), *OPERATORS.get(node["op"], {}), "axis"])
            node.setdefault("attrs", {})[key] = chance.choice([odd, chance.choice(WINDOWS)])
    return json.dumps(document)


def test_params(tmp_path):
    arrays = {"arg:a": np.ones((2, 1, 3), np.float32), "aux:b": np.ones((0, 2), np.int64), "c": np.ones(2, np.uint8)}
    write_params(path := tmp_path / "m.params", arrays)
    whole = path.read_bytes()
    for chance in cases(2000):
        path.write_bytes(damaged_bytes(whole, chance))
        with contextlib.suppress(FacemillError):
            found = read_params(path, mapped=chance.random() < 0.5)
            assert sum(array.nbytes for array in found.values()) < path.stat().st_size


@pytest.mark.parametrize("network", [zoo, spelled])
def test_symbol_json(mx, tmp_path, network, engine):
    save_zoo(mx, tmp_path / "m", network(mx))
    whole = (path := tmp_path / "m-symbol.json").read_text()
    for chance in cases(150):
        if chance.random() < 0.1:
            path.write_bytes(damaged_bytes(whole.encode(), chance))
        else:
            path.write_text(damaged_symbol(whole, chance))
        with contextlib.suppress(FacemillError):
            faces = facemill.load(tmp_path / "m", engine=engine)
            model = load_model(tmp_path / "m")
            assert faces.embed(pictures(1), resize=True).shape == (1, model.network.embedding_size)
            to_onnx(model)


@pytest.mark.parametrize("text", ["[" * 200_000, '{"nodes":' * 50_000 + "1" + "}" * 50_000], ids=["lists", "objects"])
def test_deep_nesting_in_symbol_json(tmp_path, text):
    save_model(tmp_path / "m", backbones.initialise(backbones.tiny(8), 0))
    (tmp_path / "m-symbol.json").write_text(text)
    with pytest.raises(FacemillError, match=r"m-symbol\.json is not symbol JSON: it is nested too deeply"):
        load_model(tmp_path / "m")


def test_a_graph_that_reads_itself(tmp_path):
    save_model(tmp_path / "m", backbones.initialise(backbones.tiny(8), 0))
    nodes = [("Dropout", 0), ("FullyConnected", 0), ("SoftmaxOutput", 1)]
    entries = [{"op": op, "name": op, "inputs": [[source, 0]]} for op, source in nodes]
    (tmp_path / "m-symbol.json").write_text(json.dumps({"nodes": entries, "heads": [[2, 0]]}))
    with pytest.raises(FacemillError, match="node 'Dropout' reads a node that does not come before it"):
        load_model(tmp_path / "m")


def test_onnx(tmp_path):
    model = backbones.initialise(backbones.tiny(2), 0)
    front = input_layers(model.network, Convention("", (1, 2, 3), (2, 3, 4)))
    whole = to_onnx(type(model)(front.network, model.weights | front.weights))
    del whole.metadata_props[:]
    for chance in cases(150):
        proto = onnx.ModelProto.FromString(whole.SerializeToString())
        constant = chance.choice(proto.graph.initializer[:4])
        match chance.randrange(4):
            case 0:
                keys = chance.sample(["input_mean", "input_std", "channel_order"], 2)
                values = [*WORDS[:-1], *WINDOWS, "[" * 100_000]
                onnx.helper.set_model_props(proto, {key: chance.choice(values) for key in keys})
            case 1:
                value = chance.choice([*NUMBERS, np.nan, np.inf])
                constant.raw_data = np.full(constant.dims, value, np.float32).tobytes()
            case 2:
                chance.choice(proto.graph.node[:3]).op_type = chance.choice(["Div", "Mul", "Concat", "Pow", "Gather"])
            case 3:
                chance.choice(proto.graph.input[0].type.tensor_type.shape.dim).dim_value = chance.choice(NUMBERS)
        data = proto.SerializeToString()
        (tmp_path / "m.onnx").write_bytes(damaged_bytes(data, chance, 600) if chance.random() < 0.3 else data)
        with contextlib.suppress(FacemillError):
            assert np.isfinite(facemill.load(tmp_path / "m.onnx").embed(pictures(1), resize=True)).all()


def test_pytorch_keys_and_shapes(monkeypatch, tmp_path):
    """PyTorch parses the file itself, in another process; this damages what it hands over."""
    graph = replace(backbones.iresnet((1, 1, 1, 1), 4), image_size=(16, 16))
    shapes = graph.weight_shapes
    whole = {key: np.ones(shapes[name], np.float32) for name, key in iresnet_keys(graph).items()}
    monkeypatch.setattr(torch_weights, "read_tensors", lambda _: tensors)
    for chance in cases(300):
        tensors, key = dict(whole), chance.choice([*whole, *["fc.weight", "features.weight"] * 20])
        if chance.random() < 0.5:
            values = tensors.pop(key) if chance.random() < 0.5 else tensors[key]
            tensors[damaged_bytes(key.encode(), chance).decode("latin-1")] = values
        else:
            tensors[key] = np.ones(chance.choices([0, 1, 4, 64], k=chance.randrange(4)), np.float32)
        with contextlib.suppress(FacemillError):
            model = ModelSource(tmp_path / "m.pth", None, (16, 16)).load()
            assert {name: values.shape for name, values in model.weights.items()} == shapes


def test_deep_nesting_in_onnx_and_pytorch_files(tmp_path):
    def field(number, content):
        size, length = len(content), b""
        while size > 127:
            size, length = size >> 7, length + bytes([size & 127 | 128])
        return bytes([number << 3 | 2]) + length + bytes([size]) + content

    graph = b""
    for _ in range(3000):  # a graph's node's attribute's graph
        graph = field(1, field(5, field(6, graph)))
    (tmp_path / "m.onnx").write_bytes(field(7, graph))
    (tmp_path / "m.pth").write_bytes(b"\x80\x02" + b"]" * 200_000 + b"a" * 199_999 + b".")
    for name in ("m.onnx", "m.pth"):
        with pytest.raises(FacemillError, match=f"{name} is truncated or is not"):
            facemill.load(tmp_path / name)


def write_protocol(folder, **changed):
    for name, text in (PROTOCOL | changed).items():
        (folder / f"ijbc_{name}.txt").write_bytes(text if isinstance(text, bytes) else text.encode())


def test_ijb_protocol(tmp_path):
    for chance in cases(600):
        name = chance.choice(list(PROTOCOL))
        fields = PROTOCOL[name].split(" ")
        fields[chance.randrange(len(fields))] = str(chance.choice([*NUMBERS, *WORDS[:-1], '"', "\n", ";", 10**30]))
        text = " ".join(fields).encode()
        write_protocol(tmp_path, **{name: damaged_bytes(text, chance) if chance.random() < 0.4 else text})
        with contextlib.suppress(FacemillError):
            protocol = read_protocol(tmp_path, "IJBC")
            sums = protocol.empty_sums(10)
            protocol.pool(sums, list(range(len(protocol.names))), protocol.landmarks.reshape(-1, 10))
            assert np.isfinite(score_pairs(sums, protocol.pairs)).all()


@pytest.mark.parametrize("separator", [",", ";", "\t"])
def test_ijb_protocol_as_a_spreadsheet_saves_it(tmp_path, separator):
    saved = {name: f"\ufeffIJB-C\r\n\r\n{text.replace(' ', separator)}" for name, text in PROTOCOL.items()}
    write_protocol(tmp_path, **saved)
    protocol = read_protocol(tmp_path, "IJBC")
    assert (protocol.pairs.tolist(), protocol.same.tolist()) == ([[0, 1], [0, 2], [1, 2]], [True, False, False])
    np.testing.assert_allclose(protocol.weights, [0.05, 0.1, 0.3, 0.4])
