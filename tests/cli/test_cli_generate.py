import os
import re
import subprocess
import sys
from functools import partial

import pytest
import torch

import tokendraw
from tokendraw.cli.generate import DEFAULT_MODEL
from tokendraw.heads.head import RoutingHead
from tokendraw.integrations import screening

transformers = pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")

CONTEXT = 48
PROMPTS = ["a", "bad cafe", "fed"]
LETTERS = ["<end>", *"abcdef :"]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """A random GPT-2, whose learned positions show any slip in padding, with spare logits."""
    folder = tmp_path_factory.mktemp("tiny")
    core = tokenizers.Tokenizer(tokenizers.models.BPE({c: i for i, c in enumerate(LETTERS)}, []))
    core.decoder = tokenizers.decoders.Fuse()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>")
    tokenizer.chat_template = "f:{{ messages[0].content }}{{ ':' if add_generation_prompt }}"
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"vocab_size": 16, "n_positions": CONTEXT, "n_embd": 16, "n_layer": 2, "n_head": 2}
    config = transformers.GPT2Config(**sizes, initializer_range=0.3, bos_token_id=0, eos_token_id=0)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    return folder


@pytest.fixture
def command(tiny):
    return ["generate", "--model", tiny, "--device=cpu", "--backend=portable", "--max-tokens=12"]


def naive(folder, prompt, stop=(0,), **settings):
    """One prompt, with no cache, padding or table."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    ids = [LETTERS.index(letter) for letter in prompt]
    for _ in range(12):
        logits = model(torch.tensor([ids])).logits[:, -1, : len(LETTERS)]
        history = {"prompt_ids": ids[: len(prompt)], "output_ids": ids[len(prompt) :]}
        result = tokendraw.sample(logits, backend="reference", **history, **settings)
        if (token := int(result.tokens)) in stop:
            break
        ids.append(token)
    return "".join(LETTERS[token] for token in ids[len(prompt) :])


@pytest.mark.parametrize(
    "settings",
    [
        {"seed": 1},
        {"temperature": 0},
        {"seed": -5, "temperature": 2, "top_k": 6, "top_p": 0.8, "min_p": 0.3, "sample_index": 2},
    ],
)
def test_a_batch_prints_in_order_what_each_prompt_gets_from_a_naive_loop(
    cli, command, tiny, settings
):
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    texts = [naive(tiny, prompt, **settings) for prompt in PROMPTS]
    status, out, _ = cli(*command, *PROMPTS, "--raw", *flags)
    assert status == 0
    assert out == "\n".join(f"==> {p} <==\n{t}\n" for p, t in zip(PROMPTS, texts, strict=True))


def test_rows_stop_on_their_own_at_the_end_token_or_a_stop_id(cli, command, tiny):
    texts = [naive(tiny, prompt, stop=(0, 3), seed=2) for prompt in PROMPTS]
    assert len(set(map(len, texts))) > 1
    _, out, err = cli(*command, *PROMPTS, "--raw", "--seed=2", "--stop-id=3")
    assert out.split("\n")[1::3] == texts
    assert err.startswith(f"[{sum(map(len, texts))} tokens in ")
    assert err.endswith("backend portable on cpu]\n")


@pytest.mark.parametrize(
    "settings",
    [
        {
            "repetition_penalty": 3,
            "frequency_penalty": 1,
            "presence_penalty": 1,
            "penalty_window": 3,
        },
        {"no_repeat_ngram_size": 2, "dry_multiplier": 2},
        {"top_n_sigma": 2, "typical_p": 0.9, "xtc_probability": 0.5, "xtc_threshold": 0.2},
        {"order": "llama.cpp", "temperature": 9, "top_p": 0.6},
    ],
)
def test_the_optional_settings_reach_the_sampler(cli, command, tiny, settings):
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    out = cli(*command, "a", "--raw", "--seed=1", "--backend=reference", *flags)[1]
    assert out[:-1] == naive(tiny, "a", seed=1, **settings) != naive(tiny, "a", seed=1)


def test_screen_gives_the_same_text_without_the_matmul(cli, command, tiny, monkeypatch):
    options = [*command, "a", "fed", "--raw", "--seed=1", "--backend=cpu", "--screen"]
    _, due, err = cli(*options)  # this head is too small to gain
    assert "--screen does not apply" in err and "screened" not in err
    assert due.split("\n")[1::3] == [naive(tiny, prompt, seed=1) for prompt in ("a", "fed")]
    monkeypatch.setattr(screening, "create_head", partial(screening.create_head, screened_rows=2))
    monkeypatch.delattr(RoutingHead, "_fill_plain")
    monkeypatch.setattr(torch.nn.functional, "linear", pytest.fail)  # GPT-2 has no other Linear
    status, out, err = cli(*options)
    assert (status, out) == (0, due) and "screened" in err


def test_min_tokens_holds_back_every_stop_id(cli, command):
    stops = [f"--stop-id={token}" for token in range(1, 8)]
    options = ["a", "--raw", "--seed=1", "--backend=reference", *stops]
    assert cli(*command, *options, "--min-tokens=7")[1].startswith(":" * 7)


def test_a_watermarked_text_is_found_by_detect(cli, command, tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("TOKENDRAW_WATERMARK_KEY", "7")
    options = ["--backend=reference", "--seed=1", "--temperature=9", "--min-tokens=40"]
    for flags, verdict in ([], "no watermark found"), (["--watermark"], "watermarked"):
        text = cli(*command, "a", "--raw", "--max-tokens=40", *options, *flags)[1]
        (tmp_path / "text").write_text(text, encoding="utf-16", newline="\r\n")
        assert cli("detect", tmp_path / "text", "--model", tiny)[1].startswith(verdict)


def test_a_watermark_needs_a_key_and_a_temperature(refusal, command, monkeypatch):
    monkeypatch.delenv("TOKENDRAW_WATERMARK_KEY", raising=False)
    assert "no watermark key" in refusal(*command, "a", "--alpha=0.1")
    monkeypatch.setenv("TOKENDRAW_WATERMARK_KEY", "7")
    assert "greedy" in refusal(*command, "a", "--watermark", "--temperature=0")


def test_the_chat_template_wraps_the_prompt(cli, command, tiny):
    wrapped, bare = naive(tiny, "f:bad:", seed=1), naive(tiny, "bad", seed=1)
    assert cli(*command, "bad", "--seed=1")[1] == wrapped + "\n" != bare + "\n"


def test_the_dtype_reaches_the_sampler(cli, command, monkeypatch):
    configs, create = [], tokendraw.create_sampler

    def spy(device, config, **options):
        configs.append(config)
        return create(device, config, **options)

    monkeypatch.setattr(tokendraw, "create_sampler", spy)
    assert cli(*command, "a", "--dtype=bfloat16")[0] == 0
    assert torch.bfloat16 in configs[0].dtypes


def test_generation_ends_with_the_context_and_says_so(cli, command):
    status, out, err = cli(*command, "a" * (CONTEXT - 2), "--raw", "--seed=1")
    assert (status, len(out)) == (0, 3)
    assert err.startswith("tokendraw: warning: the model's context has room for only 2 tokens\n")


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["a", "--top-p=1.5"], "top_p=1.5 is not valid"),
        (["a", "--temperature=nan"], "temperature=nan is not valid"),
        (["a", "--seed=x"], "--seed"),
        (["a", "--max-tokens=0"], "not a positive integer"),
        (["a", "--stop-id=9"], "from 0 to 8"),
        (["a", "--device=abacus"], "cannot use device 'abacus'"),
        (["a", "--device=meta"], "cannot use device 'meta'"),
        (["a", "--backend=abacus"], "there is no backend 'abacus'"),
        (["a", "--backend=cuda"], "backend 'cuda' is unavailable on cpu"),
        (["a", "--model=/no/such/folder"], "cannot load model '/no/such/folder'"),
        (["a" * CONTEXT, "--raw"], "leaves no room"),
        (["", "--raw"], "has no tokens"),
        (["caf\udce9"], "not valid UTF-8"),
    ],
)
def test_a_users_error_takes_one_line(refusal, command, args, message):
    assert message in refusal(*command, *args)


def test_a_missing_extra_says_what_to_install(refusal, command, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert "pip install 'tokendraw[generate]'" in refusal(*command, "a")


def test_ctrl_c_takes_one_line(cli, command, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(tokendraw.RequestTable, "commit", interrupt)
    assert cli(*command, "a") == (130, "", "tokendraw: interrupted\n")


def test_a_closed_pipe_ends_the_command_quietly(command):
    reader, writer = os.pipe()
    os.close(reader)
    arguments = [sys.executable, "-m", "tokendraw", *command, "a"]
    done = subprocess.run(arguments, stdout=writer, stderr=subprocess.PIPE, text=True)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, "")


def test_the_default_model_answers(cli):
    try:
        transformers.AutoConfig.from_pretrained(DEFAULT_MODEL)
    except OSError:
        pytest.skip(f"{DEFAULT_MODEL} cannot be downloaded")
    question = "What is the capital of France?"
    status, out, _ = cli("generate", question, "--seed=1", "--top-p=0.5", "--max-tokens=12")
    assert status == 0
    assert "Paris" in out


def test_a_terminal_is_told_what_it_waits_for_and_stderr_ends_with_the_speed(
    cli, command, monkeypatch
):
    speed = r"\[12 tokens in [\d.]+ s, [\d.]+ tokens a second, backend portable on cpu\]\n"
    arguments = *command, "a", "--min-tokens=12", "--order=sglang"
    assert re.fullmatch(speed, cli(*arguments)[2])
    monkeypatch.setattr("tokendraw.cli.output.has_reader", lambda: True)
    assert re.fullmatch(f".*loading.*\n.*warming up.*\n{speed}", cli(*arguments)[2])
