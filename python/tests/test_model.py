"""Whole models that run on our ops, beside stock transformers on the same weights."""

import copy
import json
import runpy
import sys
from pathlib import Path

import huggingface_hub
import pytest
import tokenizers
import torch
import transformers
from transformers.models.t5.modeling_t5 import T5LayerNorm

from conftest import IS_STRESS, ROOT, library

EXAMPLES = ROOT / "python/examples"
T5 = "google-t5/t5-small"


@pytest.fixture
def example(monkeypatch, capsys):
    """Runs an example as a program, and gives what it printed. A new interpreter would take long to import torch."""

    def run(name, *arguments):
        monkeypatch.syspath_prepend(EXAMPLES)
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr()

    return run


@pytest.fixture
def small_llama(request, tmp_path):
    """A folder with a Llama of two layers, and its tokenizer. A test may choose the width of its MLP."""
    words = ["unknown", "why", "the", "sky", "is", "blue", *(f"word{number}" for number in range(90))]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: at for at, word in enumerate(words)}, words[0]))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(tmp_path)

    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=len(words),
        hidden_size=32,
        intermediate_size=getattr(request, "param", 48),
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=0.2,
    )
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path)
    return tmp_path


def test_smollm2_gives_the_stock_tokens_and_gradients(example):
    printed = example("smollm2.py", library("nn"), "--random-weights", "--tokens", 16)
    # Each of its 30 layers has two norms and an MLP, and a last norm follows them.
    assert "patched 91 modules" in printed.err
    assert "all 16 tokens are the same" in printed.out
    assert "among 272 gradients" in printed.out
    # A model that repeats itself would agree with almost any op.
    assert len(set(json.loads(printed.out.splitlines()[0]))) > 8


@pytest.mark.parametrize("chat_template", [None, "why {{ messages[0].content }}"], ids=["base", "chat"])
def test_a_model_in_a_folder(example, small_llama, chat_template):
    if chat_template:
        (small_llama / "chat_template.jinja").write_text(chat_template)
    printed = example("smollm2.py", library("nn"), "--model", small_llama, "--tokens", 8)
    assert "patched 7 modules" in printed.err
    assert printed.out.startswith("word")
    assert "all 8 tokens are the same" in printed.out


def test_the_paged_llama_gives_the_stock_tokens(example):
    # Each prompt spans blocks, and two of them take a new block on the way.
    printed = example("paged_llama.py", library("llm"), "--random-weights", "--tokens", 8)
    *decoded, verdict = printed.out.splitlines()
    assert verdict == "all 8 tokens of all 3 prompts are the same"
    assert len({token for line in decoded for token in json.loads(line)}) > 12


def test_four_bits_need_rows_of_whole_groups(example, small_llama):
    with pytest.raises(SystemExit, match="multiple of 32 weights in each row, and the model has rows of 48"):
        example("paged_llama.py", library("llm"), "--model", small_llama, "--int4")


@pytest.mark.parametrize("small_llama", [64], indirect=True)
def test_the_paged_llama_in_four_bits(example, small_llama):
    printed = example("paged_llama.py", library("llm"), "--model", small_llama, "--tokens", 20, "--int4")
    assert "all 20 tokens of all 3 prompts are the same" in printed.out


def test_the_paged_llama_from_a_folder(example, small_llama):
    printed = example("paged_llama.py", library("llm"), "--model", small_llama, "--tokens", 50)
    assert "all 50 tokens of all 3 prompts are the same" in printed.out


def test_a_folder_with_no_llama_is_refused(example, tmp_path):
    with pytest.raises(SystemExit, match=r"(?s)cannot load .*--random-weights"):
        example("smollm2.py", library("nn"), "--model", tmp_path)
    transformers.GPT2Config().save_pretrained(tmp_path)
    with pytest.raises(SystemExit, match="of type gpt2, and the example needs a Llama"):
        example("smollm2.py", library("nn"), "--model", tmp_path)


def download_t5():
    files = ["config.json", "generation_config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]
    try:
        # One request with a short wait, where a download would try again and again.
        huggingface_hub.get_hf_file_metadata(huggingface_hub.hf_hub_url(T5, files[0]), timeout=10)
        paths = [huggingface_hub.hf_hub_download(T5, file) for file in files]
    except (OSError, huggingface_hub.errors.HTTPError) as error:
        pytest.skip(f"hub: it does not serve {T5} ({type(error).__name__})")
    return Path(paths[0]).parent


@pytest.mark.skipif(not IS_STRESS, reason="slow: it downloads a model, and trains it")
def test_t5_translates_and_learns_as_stock_on_its_real_weights(nn):
    folder = download_t5()
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    stock = transformers.T5ForConditionalGeneration.from_pretrained(folder, dtype=torch.float32)
    patched = copy.deepcopy(stock)
    called = set()

    def use_our_op(norm):
        def forward(x):
            called.add(norm)
            return nn.rms_norm(x, norm.weight, eps=norm.variance_epsilon)

        norm.forward = forward

    for module in patched.modules():
        if isinstance(module, T5LayerNorm):
            use_our_op(module)

    prompt = tokenizer("translate English to German: The house is wonderful.", return_tensors="pt").input_ids
    theirs, ours = (model.generate(prompt, max_new_tokens=20, do_sample=False) for model in (stock, patched))
    assert ours.tolist() == theirs.tolist()
    assert tokenizer.decode(ours[0], skip_special_tokens=True) == "Das Haus ist wunderbar."
    # Six encoder layers of two norms, six decoder layers of three, and one more after each stack.
    assert len(called) == 32

    labels = tokenizer("Das Haus ist herrlich.", return_tensors="pt").input_ids
    expected, actual = (model(prompt, labels=labels) for model in (stock, patched))
    torch.testing.assert_close(actual.logits, expected.logits, rtol=1e-4, atol=1e-3)
    expected.loss.backward()
    actual.loss.backward()
    for (name, their_weight), our_weight in zip(stock.named_parameters(), patched.parameters(), strict=True):
        assert (our_weight.grad - their_weight.grad).norm() < 1e-3 * their_weight.grad.norm(), name
