"""husk.save_state and husk.load_state."""

import collections
import dataclasses
import enum
import json
import random
import resource
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import safetensors.torch
import snapshot
import torch
import transformers
from run import discover
from subclasses import Bare, Box, OpaqueBox, Quantized, Slotted
from torch import nn
from torchao.prototype.safetensors.safetensors_support import unflatten_tensor_state_dict

import husk
from husk._driver.tools import find_tool
from husk._files.encoding import Encoder
from libraries import LIBRARIES, quantized
from support import FORMATS, INT4, tiny_llama

HERE = Path(__file__).parent
Point = collections.namedtuple("Point", "x y")


class Mode(enum.Flag):
    FAST = 1
    SAFE = 2


@dataclasses.dataclass(frozen=True)
class Config:
    value: object


class Plain:
    __slots__ = ("__dict__", "slot", "unset")


CLASSES = [Point, Mode, Config, Plain, Bare, Box, Slotted, Quantized]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "state.safetensors"


def describe(value):
    """Every class, attribute, stride, bit and alias, by the conformance corpus's own account."""
    facts = snapshot.Recorder({}).snapshot({"": value})
    return {
        key: fact.contiguous().flatten().view(torch.uint8).tolist()
        if torch.is_tensor(fact)
        else repr(fact)
        for key, fact in facts.items()
    }


def assert_round_trips(state, path, classes=CLASSES):
    husk.save_state(state, path)
    loaded = husk.load_state(path, classes=classes)
    assert describe(loaded) == describe(state)
    return loaded


def classes_in(state):
    encoder = Encoder()
    encoder.encode(state, "")
    return list(encoder.classes.values())


def test_every_tensor_of_the_conformance_corpus(path):
    count, refusals = 0, []
    for case in discover(HERE / "conformance").values():
        for make_args in case()[1:]:
            state = {f"argument.{n}": t for n, t in enumerate(make_args()) if torch.is_tensor(t)}
            try:
                assert_round_trips(state, path, classes_in(state))
                count += any(type(tensor) is not torch.Tensor for tensor in state.values())
            except husk.FileError as error:
                refusals.append(str(error))
    assert count > 100
    assert [
        text for text in refusals if "a function is" not in text and "holds itself" not in text
    ] == []


@pytest.mark.parametrize("name", [*LIBRARIES, *FORMATS])
def test_every_format(name, path):
    if name in LIBRARIES:
        weight = quantized(*LIBRARIES[name][:2])[0].weight
    else:
        weight = FORMATS[name](torch.randn(64, 256))
    state = {"0.weight": weight}
    is_torchao = type(weight).__module__.startswith("torchao")
    loaded = assert_round_trips(state, path, [] if is_torchao else classes_in(state))
    x = torch.randn(2, 256, dtype=weight.dtype if weight.is_floating_point() else None)
    assert nn.functional.linear(x, loaded["0.weight"]).equal(nn.functional.linear(x, weight))


def random_value(rng, depth, earlier):
    def some():
        return [random_value(rng, depth - 1, earlier) for _ in range(rng.randrange(4))]

    def holder(value):
        vars(value).update({rng.choice(["a", "a.b", "é", "", "0"]): held for held in some()})
        return value

    def slotted(value, name):
        setattr(value, name, some())
        return holder(value)

    base = torch.randn(4, 6, dtype=rng.choice([torch.complex64, torch.complex128, torch.bfloat16]))
    leaves = [
        None,
        True,
        -3,
        2**80,
        0.1,
        -0.0,
        float("nan"),
        float("-inf"),
        1j,
        "\ud800\0",
        b"\xff",
    ]
    leaves += [torch.float16, torch.device("cuda", 1), torch.Size([2, 0]), torch.channels_last, ...]
    leaves += [Mode.FAST, Mode.FAST | Mode.SAFE, range(3), slice(1, None), frozenset([1]), Config]
    leaves += [
        base,
        base.T,
        base[1:3, ::2],
        base.conj(),
        torch._neg_view(base),
        base[0].expand(3, 6),
    ]
    makers = [
        some,
        lambda: tuple(some()),
        lambda: dict(zip(["k", 1, (2, "x")], some(), strict=False)),
        lambda: collections.defaultdict(list, a=some()),
        lambda: {1, 2, 3},
        lambda: Point(some(), 2),
        lambda: Config(some()),
        lambda: slotted(Plain(), "slot"),
        lambda: slotted(base.as_subclass(Slotted), "offset"),
        lambda: holder(Box(Box(base))),
        lambda: holder(nn.Parameter(base, rng.random() < 0.5)),
        lambda: [base, base[2], base.conj().T],
        lambda: rng.choice(earlier or [torch.empty(0, 3)]),
    ]
    earlier.append(rng.choice(makers)() if depth and rng.random() < 0.8 else rng.choice(leaves))
    return earlier[-1]


def test_random_attributes(path):
    for seed in range(200):
        rng, weight = random.Random(seed), torch.ones(2).as_subclass(Bare)
        weight.extra = random_value(rng, 4, [])
        husk.save_state({"weight": weight}, path)
        loaded = husk.load_state(path, CLASSES)["weight"]
        assert describe(loaded) == describe(weight), seed
        # The corpus's account leaves out the order of attributes, and keys that are no strings.
        assert Encoder().encode(loaded, "") == Encoder().encode(weight, ""), seed


def test_strides_are_kept(path):
    base = torch.randn(4, 6)
    state = {
        "t": base.clone().T,
        "gaps": base.clone()[:, ::2],
        "a": base[1:],
        "b": base[2].expand(2, 6),
    }
    loaded = assert_round_trips(state, path)
    assert {name: t.stride() for name, t in loaded.items()} == {
        name: t.stride() for name, t in state.items()
    }
    loaded["a"].zero_()
    assert not loaded["b"].any()
    assert husk.load_state(path)["b"].equal(state["b"])


def test_plain_files_are_shared_with_safetensors(path):
    z = torch.randn(3, dtype=torch.complex64)
    state = {"odd": torch.ones(3, dtype=torch.bool), "t": torch.randn(2, 3).T, "conj": z.conj()}
    husk.save_state(state, path)
    theirs = safetensors.torch.load_file(path)
    assert all(theirs[name].equal(tensor) for name, tensor in state.items())
    husk.save_state({"plain": z}, path)
    assert b"husk.flags" not in path.read_bytes()
    safetensors.torch.save_file(
        {"z": z, "byte": torch.ones(1, dtype=torch.uint8)}, path, {"tensor_names": "z, byte"}
    )
    assert husk.load_state(path)["z"].equal(z)


def test_the_bits_survive_cpp(path, tmp_path):
    z = torch.randn(3, dtype=torch.complex64)
    program = husk.export(
        lambda z: (z.conj(), torch._neg_view(z * 1), torch._neg_view(z * 1).conj()), (z,)
    )
    program.save(tmp_path / "bits.husk")
    husk.save_state({"z": torch._neg_view(z).conj()}, path)
    subprocess.run([find_tool("husk-run"), tmp_path / "bits.husk", path, "-o", path], check=True)
    actual, expected = husk.load_state(path).values(), program(torch._neg_view(z).conj().clone())
    assert [(t.is_conj(), t.is_neg()) for t in actual] == [
        (True, False),
        (False, True),
        (True, True),
    ]
    assert all(map(torch.equal, actual, expected))


def swapped():
    tensor = torch.ones(2)
    torch.utils.swap_tensors(tensor, OpaqueBox(tensor))
    return tensor


def holding(value):
    tensor = torch.ones(2).as_subclass(Bare)
    tensor.extra = {"key": [value]}
    return tensor


def nested(depth):
    return [nested(depth - 1)] if depth else []


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (swapped, r"holds itself as w\.payload.*wrap t\.detach\(\)"),
        (lambda: torch._efficientzerotensor(3), "w can't be stored: it is a ZeroTensor"),
        (lambda: holding(threading.Lock()), r"w\.extra\.key\.0 can't be stored: a lock"),
        (lambda: holding(lambda: 1), "a function"),
        (lambda: holding(nested(100)), "nested more than 100 deep"),
        (lambda: torch.ones(2, device="meta"), "'w', which is on the meta device"),
        (lambda: torch.eye(2).to_sparse(), "sparse"),
    ],
)
def test_what_cannot_be_stored_is_named(make, message, path):
    path.write_bytes(b"old")
    with pytest.raises(husk.HuskError, match=message):
        husk.save_state({"w": make()}, path)
    assert path.read_bytes() == b"old"


def edit(path, old, new):
    content = path.read_bytes()
    end = 8 + int.from_bytes(content[:8], "little")
    header = content[8:end].replace(old, new)
    assert header != content[8:end]
    header = header.replace(b"husk.checksums", b"unused")
    path.write_bytes(len(header).to_bytes(8, "little") + header + content[end:])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b"subclasses.Bare", b"this.Unknown", "needs the class this.Unknown"),
        (b"subclasses.Bare", b"torchao.quantization.quantize_", "needs the class"),
        (b"conj", b"flip", "unknown flag 'flip'"),
        (b"attributes", b"properties", "unknown flag 'properties'"),
        (rb"version\": 1", rb"version\": 2", "format version 2"),
        (b"12345", rb"{\"frozenset\": [" * 200 + b"]}" * 200, "nested more than 100"),
        (b"12345", b"[" * 100_000, "nested more than 100"),
        (b'"shape":', b'"shape":' + b"[" * 100_000, "nested more than 1000"),
    ],
    ids=range(8),
)
def test_what_cannot_be_loaded_is_named(old, new, message, path):
    husk.save_state({"w": holding(12345), "z": torch.ones(2, dtype=torch.complex64).conj()}, path)
    edit(path, old, new)
    with pytest.raises(husk.FileError, match=message):
        husk.load_state(path, [Bare])
    assert "this" not in sys.modules


def test_a_users_class_on_torchaos_list_gets_its_layout(path, monkeypatch):
    from torchao.prototype.safetensors import safetensors_support, safetensors_utils
    from torchao.utils import TorchAOBaseTensor

    class Gained(TorchAOBaseTensor):
        tensor_data_names, tensor_attribute_names = ["qdata"], ["gain"]

        def __new__(cls, qdata, gain):
            return torch.Tensor._make_wrapper_subclass(cls, qdata.shape)

        def __init__(self, qdata, gain):
            self.qdata, self.gain = qdata, gain

    monkeypatch.setitem(safetensors_utils.ALLOWED_CLASSES, "Gained", Gained)
    for module in (safetensors_support, safetensors_utils):
        monkeypatch.setattr(module, "ALLOWED_TENSORS_SUBCLASSES", ["Gained"])
    husk.save_state({"layer.weight": Gained(torch.eye(2), 3)}, path)
    with safetensors.safe_open(path, "pt") as file:
        state, _ = safetensors_support.unflatten_tensor_state_dict(
            safetensors.torch.load_file(path), file.metadata()
        )
    assert (state["layer.weight"].gain, state["layer.weight"].qdata.trace()) == (3, 2)


def test_safe_globals_are_built(path):
    husk.save_state({"w": holding(1)}, path)
    with torch.serialization.safe_globals([Bare]):
        assert type(husk.load_state(path)["w"]) is Bare


def test_a_damaged_file_loads_or_raises_husks_own_error(path):
    original, rng, refused = (HERE / "data/version1.safetensors").read_bytes(), random.Random(0), 0
    end = 8 + int.from_bytes(original[:8], "little")
    header = json.loads(original[8:end])
    for _ in range(1500):
        metadata = dict(header["__metadata__"])
        key = rng.choice(["husk.state", "husk.flags"])
        words = metadata[key].replace(":", " : ").replace(",", " , ").split(" ")
        places = [at for at, word in enumerate(words) if word not in ("", ":", ",")]
        at, junk = rng.choice(places), rng.choice([words[rng.choice(places)], "-1", "null", "1e99"])
        core = words[at].strip("[]{}")
        words[at] = words[at].replace(core, junk.strip("[]{}")) if core else ""
        text = json.dumps(header | {"__metadata__": metadata | {key: "".join(words)}}).encode()
        path.write_bytes(len(text).to_bytes(8, "little") + text + original[end:])
        try:
            husk.load_state(path, CLASSES)
        except husk.FileError:
            refused += 1
    assert 500 < refused < 1500


def test_a_model_on_the_meta_device_is_filled(path):
    def build():
        model = nn.Sequential(
            nn.Embedding(64, 64), nn.Linear(64, 64), nn.BatchNorm1d(64), nn.Linear(64, 64)
        )
        model[3].weight = model[0].weight
        return model.eval()

    model, ids = build(), torch.arange(5)
    model[1].weight = nn.Parameter(FORMATS["torchao_int4"](model[1].weight.detach()), False)
    husk.save_state(model.state_dict(), path)
    with torch.device("meta"):
        empty = build()
    filled = build()
    bias = filled[1].bias
    for target in (empty, filled):
        husk.load_state(path, into=target)
        assert target(ids).equal(model(ids))
        assert target[3].weight is target[0].weight
        assert [p.requires_grad for p in target.parameters()] == [
            p.requires_grad for p in model.parameters()
        ]
    assert filled[1].bias is bias
    with pytest.raises(husk.HuskError, match=r"the module has no 1\.weight"):
        husk.load_state(path, into=filled[:1])


def test_a_lazy_module_is_filled(path):
    model, lazy = nn.Linear(3, 4), nn.LazyLinear(4)
    husk.save_state(model.state_dict(), path)
    husk.load_state(path, into=lazy)
    assert lazy(torch.ones(3)).equal(model(torch.ones(3)))


def test_torchaos_layout_in_both_directions(tmp_path):
    ids, model = torch.tensor([[1, 2, 3]]), tiny_llama()
    transformers.LlamaForCausalLM(model.config).save_pretrained(tmp_path / "dense")
    config = transformers.TorchAoConfig(INT4)
    model = transformers.LlamaForCausalLM.from_pretrained(
        tmp_path / "dense", quantization_config=config
    )
    model.save_pretrained(tmp_path / "theirs", max_shard_size=40_000)
    other = tiny_llama()
    husk.load_state(tmp_path / "theirs", into=other)
    assert other(ids).logits.equal(model(ids).logits)

    husk.save_state(model.state_dict(), tmp_path / "ours", max_shard_bytes=40_000)
    model.config.save_pretrained(tmp_path / "ours")
    assert transformers.LlamaForCausalLM.from_pretrained(tmp_path / "ours")(ids).logits.equal(
        model(ids).logits
    )

    husk.save_state(model.state_dict(), path := tmp_path / "one.safetensors")
    with safetensors.safe_open(path, "pt") as file:
        state, left = unflatten_tensor_state_dict(
            safetensors.torch.load_file(path), file.metadata()
        )
    assert not left
    assert all(
        state[name].dequantize().equal(t.dequantize()) for name, t in model.state_dict().items()
    )

    shard = sorted((tmp_path / "theirs").glob("model-*"))[1]
    shard.unlink()
    with pytest.raises(husk.FileError, match=shard.name):
        husk.load_state(tmp_path / "theirs")


def test_shards_are_replaced_whole_or_not_at_all(tmp_path):
    old = {"a": torch.ones(100), "b": torch.ones(100)}
    husk.save_state(old, tmp_path, max_shard_bytes=1)
    files, limits = sorted(tmp_path.iterdir()), resource.getrlimit(resource.RLIMIT_FSIZE)
    new = {"a": torch.zeros(100), "b": torch.zeros(1_000_000)}
    resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, limits[1]))
    try:
        with pytest.raises(husk.FileError, match="File too large"):
            husk.save_state(new, tmp_path, max_shard_bytes=1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert sorted(tmp_path.iterdir()) == files
    assert husk.load_state(tmp_path)["a"].all()
    for limit, count in ((1, 3), (None, 1), (1, 3)):
        husk.save_state(new, tmp_path, max_shard_bytes=limit)
        assert len(list(tmp_path.iterdir())) == count
        assert not husk.load_state(tmp_path)["a"].any()


def version_1():
    z = torch.complex(torch.arange(6.0), torch.ones(6)).view(2, 3)
    weight = Quantized(torch.arange(6, dtype=torch.int8).view(3, 2).T, torch.ones(2, 1) / 4)
    weight.extra = Config([Point(2**70, float("inf")), Mode.SAFE, {(1, 2): torch.int8}, b"x", {3}])
    slotted = torch.arange(3).as_subclass(Slotted)
    slotted.offset = weight.extra
    state = {"weight": weight, "slotted": slotted, "z": z, "conj": z.conj()[1]}
    return state | {
        "neg": torch._neg_view(z.to(torch.complex128)),
        "bias": nn.Parameter(torch.ones(2)),
    }


def test_version_1_opens():
    """The file is kept as it is."""
    assert describe(husk.load_state(HERE / "data/version1.safetensors", CLASSES)) == describe(
        version_1()
    )
