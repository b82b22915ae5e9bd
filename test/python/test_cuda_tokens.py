"""What one step of a decoder launches, as the simulator counts it."""

import dataclasses

import pytest
import torch

import husk
from cuda_formats import edited_ptx
from decoders import CLASSES, CONTEXT, WORDS, make_decoder
from husk.testing import SimulationError, profile
from support import assert_close
from test_ptxas import NO_SPILLS, assemble

TARGET = "cuda:sm_90"


def save_and_step(name, layers, batch, path, **settings):
    _, append = make_decoder(name, layers=layers, batch=batch, **settings)
    ids = torch.randint(WORDS, (batch, 1))
    shapes = ({1: torch.export.Dim("tokens", min=1, max=CONTEXT)},)
    husk.export(append, (ids,), None, shapes, TARGET).save(path)
    loaded = husk.load(path)
    return profile(loaded, ids)[1], loaded.report()


@pytest.mark.parametrize(("name", "batch"), [*zip(CLASSES, (1, 4, 1), strict=True)])
def test_a_layer_is_eight_launches_and_no_operator(name, batch, tmp_path):
    (few, small), (many, large) = (
        save_and_step(name, n, batch, tmp_path / "own.husk") for n in (2, 4)
    )
    assert len(many) - len(few) == 2 * 8
    assert small.library_ops and large.library_ops == small.library_ops
    assert not any(own.bank_conflicts for own in many if not own.kernel.startswith("attend"))


@pytest.mark.parametrize(
    ("architecture", "name"), [*zip(("sm_80", "sm_90", "sm_120"), CLASSES, strict=True)]
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_no_kernel_of_a_step_spills(architecture, name, dtype):
    """At the widths of real models."""
    sizes = {
        "hidden_size": 2560,
        "head_dim": 256 if name == "gemma3" else 128,
        "num_key_value_heads": 1,
    }
    _, append = make_decoder(name, dtype, **sizes)
    program = husk.export(
        append, (torch.zeros(1, 1, dtype=torch.int64),), target=f"cuda:{architecture}"
    )
    kernels = program.assembly()
    assert {
        "attend_0",
        "map_0",
        *(product.kernel for product in program.report().fused),
    } <= kernels.keys()
    for kernel, ptx in kernels.items():
        assert NO_SPILLS in assemble(architecture, ptx).stderr, kernel


def attend(query, keys, values, mask):
    return torch.nn.functional.scaled_dot_product_attention(
        query, keys, values, mask, enable_gqa=True
    )


@dataclasses.dataclass
class Attention:
    keys: int = 1024

    def __post_init__(self):
        self.given = (
            torch.randn(1, 4, 1, 128).half(),
            *(torch.randn(1, 1, self.keys, 128).half() for _ in "kv"),
        )

    def run(self, first, end):
        places = torch.arange(self.keys)[None]
        given = *self.given, (places >= first) & (places < end)
        result, (launch,) = profile(husk.export(attend, given, target=TARGET), *given)
        assert_close(result, attend(*given))
        return launch


def test_attention_reads_only_what_its_mask_shows_and_each_key_once():
    attention = Attention()
    one = attention.run(0, 8)
    assert one.grid == (1, 16, 1)
    for first, end in ((0, 512), (600, 1000), (0, 1024)):
        more = attention.run(first, end).global_bytes_read - one.global_bytes_read
        # Each of a key's 16 lanes also reads its mask.
        assert more == (end - first - 8) * (2 * 128 * 2 + 16 * 2)


@pytest.mark.parametrize(
    ("pattern", "replacement", "fault"),
    [
        (r"atom\.acq_rel", "atom.relaxed", "no release and acquire"),
        (r"atom(\S+)\.inc", r"atom\1.add", "race|counters at zero"),
        (
            r"(?s)griddepcontrol\.wait;(.*)ret;",
            r"\1griddepcontrol.wait; ret;",
            "before griddepcontrol",
        ),
    ],
)
def test_a_fault_in_the_order_of_blocks_or_kernels_is_caught(pattern, replacement, fault):
    with (
        edited_ptx(pattern, replacement, kind="attend"),
        pytest.raises(SimulationError, match=fault),
    ):
        Attention(256).run(0, 200)


def test_wrong_attention_is_caught_on_first_use():
    given = *Attention(256).given, torch.arange(256)[None] < 1
    with edited_ptx(r"ex2\.approx\.ftz", "abs", kind="attend"):
        program = husk.export(attend, given, target=TARGET)
    with pytest.warns(husk.HuskWarning, match="the CUDA kernel attend_0 differs"):
        result, launches = profile(program, *given)
    assert not launches
    assert_close(result, attend(*given))


def test_a_wrong_write_of_rows_is_caught_on_first_use():
    def store(cache, at, x):
        cache.index_copy_(0, at, x * x + 1)

    given = torch.zeros(5000, 16), torch.tensor([7]), torch.zeros(1, 16)
    with edited_ptx(r"mul\.rn\.f32", "add.rn.f32", kind="map"):
        program = husk.export(store, given, target=TARGET)
    with pytest.warns(husk.HuskWarning, match="the CUDA kernel map_0 differs"):
        assert not profile(program, *given)[1]
    assert given[0].sum() == given[0][7].sum() == 16


def test_an_index_out_of_range_stops_the_kernel():
    cache, x = torch.zeros(5, 16), torch.ones(1, 16)
    program = husk.export(
        lambda *own: own[0].index_copy_(0, *own[1:]), (cache, torch.tensor([4]), x), target=TARGET
    )
    profile(program, cache, torch.tensor([4]), x)
    for index in (5, -1, 2**32):
        with pytest.raises(SimulationError, match="traps"):
            profile(program, cache, torch.tensor([index]), x)
