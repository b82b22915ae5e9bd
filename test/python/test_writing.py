"""`husk generate` and `husk chat`, which do without transformers."""

import io
import json
import signal
import subprocess
import sys

import pytest
import tokenizers
import torch
import transformers

from checkpoints import command, create
from husk._cli import main
from husk._cli.logits import Place
from husk._cli.sampling import weigh
from husk._cli.text import Reply, Tokenizer


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    create("llama", folder := tmp_path_factory.mktemp("llama"))
    assert main(["compile", str(folder), "-o", str(folder / "model.husk")]) == 0
    return folder / "model.husk"


SETTINGS = {
    "sequence_bias": [[[5], 2.0], [[7, 9], -3.0], [[3, 7, 2], 1.0]],
    "encoder_repetition_penalty": 1.5,
    "repetition_penalty": 1.3,
    "no_repeat_ngram_size": 2,
    "encoder_no_repeat_ngram_size": 2,
    "bad_words_ids": [[1], [4], [7, 11]],
    "min_length": 7,
    "min_new_tokens": 2,
    "forced_bos_token_id": 6,
    "forced_eos_token_id": [1, 2],
    "exponential_decay_length_penalty": [1, 1.5],
    "suppress_tokens": [0, 8],
    "begin_suppress_tokens": [9, 10],
    "temperature": 0.6,
    "top_h": 0.5,
    "top_k": 5,
    "top_p": 0.7,
    "min_p": 0.1,
    "typical_p": 0.6,
    "epsilon_cutoff": 0.02,
    "eta_cutoff": 0.2,
}
#: `min_new_tokens` takes the place of `min_length`.
TOGETHER = [name for name in SETTINGS if name != "min_length"]


@pytest.mark.parametrize("first", [1, 4])
@pytest.mark.parametrize("names", [*([name] for name in SETTINGS), TOGETHER], ids="+".join)
def test_each_setting_means_what_it_does_in_transformers(names, first):
    settings = {"temperature": 1.0, "top_k": 0} | {name: SETTINGS[name] for name in names}
    config = transformers.LlamaConfig(
        vocab_size=40,
        hidden_size=8,
        num_hidden_layers=1,
        num_attention_heads=1,
        intermediate_size=8,
    )
    model, prompt = transformers.LlamaForCausalLM(config), [3, 7, 12, 7][:first]
    model.lm_head.weight.normal_()
    written = model.generate(
        torch.tensor([prompt]),
        **settings,
        do_sample=True,
        eos_token_id=1,
        max_new_tokens=30,
        output_scores=True,
        output_logits=True,
        return_dict_in_generate=True,
    )
    free = first + (first == 1 and "forced_bos_token_id" in settings)
    for count, (logits, scores) in enumerate(zip(written.logits, written.scores, strict=True)):
        place = Place(
            written.sequences[0, : first + count].tolist(), first, first + 30, prompt, [1], free
        )
        tokens, weights = weigh(logits, settings, place)
        actual = torch.zeros(40).index_copy_(0, tokens, weights.softmax(0))
        torch.testing.assert_close(actual, scores[0].softmax(0))


def describe_bytes(**settings):
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    own = tokenizers.Tokenizer(tokenizers.models.BPE({c: n for n, c in enumerate(alphabet)}, []))
    own.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    own.decoder = tokenizers.decoders.ByteLevel()
    return {"json": own.to_str(), "settings": settings}


def test_a_reply_shows_whole_characters_and_no_part_of_a_stop():
    tokenizer = Tokenizer(describe_bytes())
    reply, shown = Reply(tokenizer, ["世界!", "never"]), []
    for token in tokenizer.encode("né 世界? 世界! more"):
        reply.add(token)
        shown.append(reply.take())
    assert "".join(shown) == reply.text == "né 世界? "
    assert reply.is_stopped


def test_a_special_token_may_be_a_stop():
    tokenizer = Tokenizer(describe_bytes(bos_token="<s>", eos_token="</s>"))
    reply = Reply(tokenizer, ["</s>"])
    for token in tokenizer.encode("a<s>b</s>c"):
        reply.add(token)
    assert (reply.text, reply.is_stopped) == ("ab", True)


def test_a_stop_string_ends_at_the_token_that_completes_it():
    tokenizer = Tokenizer(describe_bytes())
    tokens = tokenizer.encode("aé! aé")
    found = [n for n in range(1, len(tokens) + 1) if tokenizer.completes(tokens[:n], ["aé", "?"])]
    assert found == [3, 8]


def test_a_template_gets_what_transformers_gives_it():
    template = """{{ bos_token }}{% for m in messages %}
        {% if m.role == 'system' %}{% continue %}{% endif %}
        {% generation %}{{ m | tojson }}{% endgeneration %}
    {% endfor %}{{ tools }}{{ strftime_now('%Y') | length }}{{ add_generation_prompt }}"""
    described = describe_bytes(chat_template=template, bos_token="<s>")
    theirs = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(described["json"]), **described["settings"]
    )
    messages = [{"role": "system", "content": "a"}, {"role": "user", "content": "<é> {{ 1 }}"}]
    expected = theirs.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert Tokenizer(described).encode_chat(messages) == expected


def test_stop_ends_the_reply_before_its_text(path, capsys):
    words = command(capsys, "generate", path, "w1 w2", "-n", 8)["text"].split()
    stop = f" {words[3]} {words[4]}"
    result = command(capsys, "generate", path, "w1 w2", "-n", 8, "--stop", "?", "--stop", stop)
    assert (result["text"], result["stop"]) == (" ".join(words).partition(stop)[0], "stop")
    assert main(["generate", str(path), "w1 w2", "--stop", stop]) == 0
    said = capsys.readouterr()
    assert said.out == result["text"] + "\n"
    assert said.err.count("a second") == 2


def test_a_chat_reads_only_what_is_new(path, capsys, monkeypatch):
    lines = io.BytesIO(b"\xef\xbb\xbfw1 w2\r\n\r\nw3\r\n" + b"w4 " * 30)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(lines))
    assert main(["chat", str(path), "-n", "4", "--json"]) == 1
    said = capsys.readouterr()
    first, second = map(json.loads, said.out.splitlines())
    assert (first["cached_tokens"], second["cached_tokens"]) == (0, 7)
    whole = f"user w1 w2 assistant {first['text']} user w3 assistant"
    assert second["tokens"] == command(capsys, "generate", path, whole, "--raw", "-n", 4)["tokens"]
    assert "must have from 1 to 31" in said.err


def test_a_typed_chat_outlives_ctrl_c_and_a_full_context(path, capsys, monkeypatch):
    typed = io.StringIO("w1 w2\n" + "w4 " * 30 + "\n" + "w3 w5\n" * 4)
    typed.isatty, add, added = lambda: True, Reply.add, []

    def interrupt_the_second(reply, token):
        add(reply, token), added.append(token)
        if len(added) == 2:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(sys, "stdin", typed)
    monkeypatch.setattr(Reply, "add", interrupt_the_second)
    assert main(["chat", str(path), "-n", "4", "--json", "--stop=--"]) == 0
    said = capsys.readouterr()
    first, second, *others = map(json.loads, said.out.splitlines())
    assert (first["stop"], len(first["tokens"]), len(others)) == ("interrupt", 2, 3)
    assert "as it was" in said.err
    assert "the model forgets" in said.err
    whole = f"user w1 w2 assistant {first['text']} user w3 w5 assistant"
    assert second["tokens"] == command(capsys, "generate", path, whole, "--raw", "-n", 4)["tokens"]


def test_the_command_imports_no_large_library(path):
    script = "import sys, husk._cli; husk._cli.main(sys.argv[1:]); print(*sys.modules)"
    arguments = sys.executable, "-c", script, "generate", path, "w1", "--top-k=3"
    modules = subprocess.run(arguments, capture_output=True, text=True, check=True).stdout.split()
    assert "tokenizers" in modules
    assert not {"transformers", "torchao", "sympy", "torch._dynamo"} & set(modules)
