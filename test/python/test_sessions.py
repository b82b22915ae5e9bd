"""Sessions of a saved decoder, several sequences in one call, and keys in 8 bits."""

import concurrent.futures
import copy
import functools

import pytest
import torch

import husk
from architectures import WORDS, create
from husk._cli import main
from support import error_in_norm

IDS = torch.randint(3, WORDS, (4, 700), generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def compile_model(tmp_path_factory):
    @functools.cache
    def write(name, *flags):
        model, folder = create(name), tmp_path_factory.mktemp(name)
        model.save_pretrained(folder)
        assert main(["compile", str(folder), "-o", str(folder / "model.husk"), *flags]) == 0
        return model, folder / "model.husk"

    def load(name, *flags):
        model, path = write(name, *flags)
        return model, husk.load(path)

    return load


def assert_follows(logits, model, ids, bound=1e-4):
    assert error_in_norm(logits, model(ids).logits[:, -1]) < bound


@pytest.mark.parametrize("name", ["llama", "gemma3_text", "qwen3_5_text"])
def test_a_session_is_copied_and_cut_back(name, compile_model):
    model, loaded = compile_model(name, "--context=700")
    first, ids, other = loaded.session(), IDS[:1], IDS[1:2]
    assert_follows(first(ids[:, :600]), model, ids[:, :600])
    second = copy.copy(first)
    first.truncate(30)
    assert (loaded.lengths, first.lengths, second.lengths) == ([0], [30], [600])
    assert_follows(first(other[:, :5]), model, torch.cat([ids[:, :30], other[:, :5]], 1))
    assert_follows(second(ids[:, 600:601]), model, ids[:, :601])
    del loaded
    second.truncate(0)
    assert_follows(second(other[:, :1]), model, other[:, :1])


@pytest.mark.parametrize("name", ["llama", "qwen3_5_text"])
def test_a_refused_call_leaves_a_session_as_it_was(name, compile_model):
    model, loaded = compile_model(name, "--context=700")
    loaded(IDS[:1, :9])
    late = IDS[:1, 9:690].index_fill(1, torch.tensor(680), WORDS)
    for ids, message in (late, "out of range"), (IDS[:1], "no room for 700"):
        with pytest.raises(husk.HuskError, match=message):
            loaded(ids)
    for arguments, message in (
        ([10], "9 tokens can't"),
        ([-1], "to -1"),
        ([2, 1], "from 0 to 0"),
        ([1.5], "integers"),
    ):
        with pytest.raises(husk.HuskError, match=message):
            loaded.truncate(*arguments)
    assert_follows(loaded(IDS[:1, 9:10]), model, IDS[:1, :10])


def test_a_refused_cut_leaves_a_session_as_it_was(compile_model):
    model, loaded = compile_model("qwen3_5_text", "--context=700")
    loaded(IDS[:1, :9])
    with torch.autocast("cpu"), pytest.raises(husk.HuskError, match="autocast"):
        loaded.truncate(5)
    assert_follows(loaded(IDS[:1, 9:10]), model, IDS[:1, :10])


def compile_with_nan(name, folder, *flags):
    """The token 2 gives keys and values that are NaN."""
    model = create(name)
    head = model.get_output_embeddings()
    head.weight, model.config.tie_word_embeddings = torch.nn.Parameter(head.weight.clone()), False
    model.get_input_embeddings().weight[2] = torch.nan
    model.save_pretrained(folder)
    assert (
        main(["compile", str(folder), "-o", str(folder / "nan.husk"), "--context=40", *flags]) == 0
    )
    return husk.load(folder / "nan.husk")


@pytest.mark.parametrize(("name", "form"), [("llama", "int8"), ("gemma3_text", "float")])
def test_forgotten_tokens_leave_no_trace(name, form, tmp_path):
    loaded = compile_with_nan(name, tmp_path, "--batch=2", f"--cache-format={form}")
    spoilt = IDS[:1, :30].index_fill(1, torch.tensor(5), 2)
    for kept, following in (0, IDS[:1, :1]), (0, IDS[:1, :3]), (3, IDS[:1, :1]):
        session, clean = loaded.session(), loaded.session()
        session(spoilt[:, :3])
        assert session(spoilt[:, 3:]).isnan().all()
        session.truncate(kept) if kept else session["clear"](torch.tensor([0]))
        if kept:
            clean(spoilt[:, :kept])
        torch.testing.assert_close(session(following), clean(following))


def test_an_encoder_decoder_needs_a_source_and_forgets_the_last(tmp_path):
    loaded, start = compile_with_nan("t5", tmp_path), IDS[:1, :1]
    with pytest.raises(husk.HuskError, match="call 'start' before 'append'"):
        loaded["append"](start)
    clean = loaded.session()
    loaded["start"](IDS[:1, :9].index_fill(1, torch.tensor(5), 2))
    assert loaded.copy()["append"](start).isnan().all()
    loaded["append"](IDS[:1, :4])
    for session in loaded, clean:
        session["start"](IDS[:1, :3])
    torch.testing.assert_close(loaded["append"](start), clean["append"](start))


def test_sessions_run_in_threads_of_their_own(compile_model):
    _, loaded = compile_model("llama", "--context=700")

    def read(ids):
        session = loaded.session()
        return torch.cat([session(part) for part in ids[None, :200].split([100] + [1] * 100, 1)])

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert all(map(torch.equal, pool.map(read, IDS), map(read, IDS)))


def test_any_state_gets_sessions(tmp_path):
    total = torch.zeros(3)
    husk.export(lambda x: total.add_(x).clone(), (torch.ones(3),)).save(tmp_path / "total.husk")
    loaded = husk.load(tmp_path / "total.husk")
    loaded(torch.ones(3))
    sums = [own(torch.ones(3))[0] for own in (loaded.copy(), loaded.session(), loaded)]
    assert sums == [2, 1, 2]
    with pytest.raises(husk.HuskError, match="only a decoder"):
        loaded.truncate(0)


@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("llama", "float"),
        ("llama", "int8"),
        ("gemma3_text", "int8"),
        ("gpt_oss", "float"),
        ("lfm2", "float"),
    ],
)
def test_sequences_join_and_leave_a_batch(name, form, compile_model):
    model, loaded = compile_model(name, "--context=64", "--batch=4", f"--cache-format={form}")
    bound, lengths = 3e-2 if form == "int8" else 1e-4, [0] * 4

    def append(numbers, count=1):
        ids = torch.stack([IDS[n, lengths[n] : lengths[n] + count] for n in numbers])
        for number, logits in zip(numbers, loaded(ids, torch.tensor(numbers)), strict=True):
            lengths[number] += count
            assert_follows(logits[None], model, IDS[number, None, : lengths[number]], bound)
        assert loaded.lengths == lengths

    append([2], 20)
    append([0, 3], 5)
    for numbers in [0, 2, 3], [3, 2, 1, 0], [1, 2], [3], [3, 1, 0], [2, 1, 3]:
        append(numbers)
    loaded["clear"](torch.tensor([2]))
    loaded.truncate(4, 3)
    lengths[2:] = 0, 4
    append([3, 2, 1, 0])
    for numbers in [1, 1], [0, 4]:
        with pytest.raises(husk.HuskError, match="different numbers from 0 to 3"):
            loaded(IDS[:2, :1], torch.tensor(numbers))
    with pytest.raises(husk.HuskError, match="in sequence 1, the context"):
        loaded(IDS[:2, :60], torch.tensor([2, 1]))
    loaded.reset()
    assert_follows(loaded(IDS[:2, :7]), model, IDS[:2, :7], bound)


def test_a_batch_reads_its_cache_in_place(compile_model):
    _, loaded = compile_model("llama", "--context=64", "--batch=4", "--cache-format=int8")
    cached = [own.type for own in loaded._manifest.zeros if own.type.shape[-1] == 16]
    assert [own.dtype.name for own in cached] == ["I8"] * 4
    assert loaded._manifest.entries[0].outputs[0].type.shape[0] == -1
    with torch.profiler.profile(record_shapes=True) as profile:
        loaded(IDS[:, :9])
        loaded(IDS[:, :1])
    readers = {event.name for event in profile.events() if [4, 2, 64, 16] in event.input_shapes}
    assert readers
    assert not {"aten::index_select", "aten::_to_copy"} & readers
