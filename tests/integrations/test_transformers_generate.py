import copy
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch

import tokendraw
from tokendraw.backends.portable import PortableSampler

transformers = pytest.importorskip("transformers")

from tokendraw.integrations.transformers import disable, enable  # noqa: E402

VOCAB, PAD, EOS = 96, 0, 1
PROMPTS = [[5, 9, 2, 7, 11, 3], [8, 4], [6, 6, 13, 20]]
TABLE = torch.randn(VOCAB, VOCAB, generator=torch.Generator().manual_seed(0)) * 2
TABLE[:, PAD] += 3  # likely enough that a penalty on the padding would show
TABLE[:, EOS] = -30


def tiny_llama():
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=VOCAB, hidden_size=16, intermediate_size=16, num_hidden_layers=1,
        num_attention_heads=2, pad_token_id=PAD, eos_token_id=EOS, bos_token_id=2,
    )  # fmt: skip
    return transformers.LlamaForCausalLM(config).eval()


@pytest.fixture
def model():
    """Its logits are looked up by the last token, and so are exactly the same in any batch."""

    def look_up(module, args, kwargs, output):
        ids = kwargs.get("input_ids")
        output.logits = TABLE[ids] if ids is not None else TABLE[None, 3:4]
        return output

    model = tiny_llama()
    model.register_forward_hook(look_up, with_kwargs=True)
    return enable(model)


@pytest.fixture
def portable(model):
    """Each set of features would have the `cpu` backend compile."""
    enable(model, backend="portable")


def padded(prompts):
    width = max(map(len, prompts))
    ids = torch.tensor([[PAD] * (width - len(prompt)) + prompt for prompt in prompts])
    return {"input_ids": ids, "attention_mask": (ids != PAD).long()}


def generate(model, prompts, **options):
    inputs = padded(prompts)
    output = model.generate(**inputs, **{"do_sample": True, "max_new_tokens": 10} | options)
    return output[:, inputs["input_ids"].shape[1] :].tolist()


def by_hand(prompt, count=10, **settings):
    ids = list(prompt)
    for _ in range(count):
        logits = TABLE[ids[-1]][None]
        ids.append(int(tokendraw.sample(logits, step=len(ids), **settings).tokens))
    return ids[len(prompt) :]


def test_each_prompt_gets_the_tokens_of_its_seed_and_unpadded_step(model):
    found = generate(model, PROMPTS, seed=[1, 2, 3], temperature=1.7, top_p=0.8, top_k=20)
    settings = {"temperature": 1.7, "top_p": 0.8, "top_k": 20}
    assert found == [by_hand(p, seed=i + 1, **settings) for i, p in enumerate(PROMPTS)]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"repetition_penalty": 3.0},
        {"no_repeat_ngram_size": 1},
        {"no_repeat_ngram_size": 2, "min_new_tokens": 3},
        {"bad_words_ids": [[PAD, 8, 4, PAD]], "top_k": 1},
    ],
    ids=str,
)
def test_a_prompt_gets_the_same_tokens_alone_and_in_a_batch(model, options):
    together = generate(model, PROMPTS, seed=torch.tensor([7, 8, 9]), **options)
    alone = [generate(model, [p], seed=7 + i, **options)[0] for i, p in enumerate(PROMPTS)]
    assert together == alone


def test_the_models_generation_config_is_honoured_and_left_unchanged(model):
    model.generation_config.update(do_sample=True, temperature=2.0, top_k=7, max_new_tokens=10)
    before = model.generation_config.to_dict()
    output = model.generate(torch.tensor(PROMPTS[:1]), seed=4)
    assert output[0, 6:].tolist() == by_hand(PROMPTS[0], seed=4, temperature=2.0, top_k=7)
    assert model.generation_config.to_dict() == before


def test_a_config_given_by_position_is_honoured(model):
    config = transformers.GenerationConfig(do_sample=True, top_k=3, max_new_tokens=10)
    output = model.generate(torch.tensor(PROMPTS[:1]), config, seed=4)
    assert output[0, 6:].tolist() == by_hand(PROMPTS[0], seed=4, top_k=3)
    assert config.do_sample


def test_return_sequences_are_the_sample_indices_of_one_seed(model):
    found = generate(model, PROMPTS[:2], seed=[5, 6], num_return_sequences=2)
    due = [
        by_hand(PROMPTS[i], seed=5 + i, sample_index=j, top_k=50) for i in (0, 1) for j in (0, 1)
    ]
    assert found == due


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0.6, "top_p": 0.7},
        {"temperature": 3.0, "top_k": 0, "top_p": 0.8, "min_p": 0.2},
        {"temperature": 2.0, "typical_p": 0.5},
        {"epsilon_cutoff": 0.02, "eta_cutoff": 0.3},
        {"temperature": 2.0, "top_h": 0.6, "top_k": 5},
        {
            "temperature": 2.0,
            "top_p": 0.9,
            "watermarking_config": transformers.WatermarkingConfig(),
        },
        {"repetition_penalty": 1.5, "suppress_tokens": [PAD], "renormalize_logits": True},
        {"do_sample": False, "repetition_penalty": 1.5},
    ],
    ids=lambda options: "-".join(options),
)
def test_the_scores_are_those_of_transformers_own_filters_applied_once(model, options):
    options = {"do_sample": True, "output_scores": True, "return_dict_in_generate": True} | options
    ids = torch.arange(2, 34).view(16, 2)
    ours = model.generate(ids, max_new_tokens=2, **options)
    disable(model)
    for step, scores in enumerate(ours.scores):
        theirs = model.generate(ours.sequences[:, : 2 + step], max_new_tokens=1, **options)
        torch.testing.assert_close(scores, theirs.scores[0])
        assert scores.gather(1, ours.sequences[:, 2 + step, None]).isfinite().all()


def test_greedy_decoding_equals_transformers_and_warns_of_a_seed(model):
    with pytest.warns(UserWarning, match="seed has no effect"):
        ours = generate(model, PROMPTS, do_sample=False, seed=1)
    assert ours == generate(disable(model), PROMPTS, do_sample=False)


def test_a_streamer_gets_the_prompt_every_token_and_the_end(model):
    events = []

    class Streamer:
        def put(self, ids):
            events.extend(ids.flatten().tolist())

        def end(self):
            events.append("end")

    tokens = generate(model, PROMPTS[:1], seed=1, streamer=Streamer())[0]
    assert events == [*PROMPTS[0], *tokens, "end"]


def test_a_row_stops_at_its_end_token_and_the_others_go_on(model):
    free = generate(model, PROMPTS, seed=[1, 2, 3], temperature=3.0)
    end = next(token for token in free[1][1:8] if token not in (*free[0], PAD))
    cut = free[1].index(end) + 1
    found = generate(model, PROMPTS, seed=[1, 2, 3], temperature=3.0, eos_token_id=end)
    assert found[:2] == [free[0], free[1][:cut] + [PAD] * (10 - cut)]


def test_the_callers_processors_and_stopping_rules_run_and_see_real_scores(model):
    kept = []

    def only_even(ids, scores):
        return scores.masked_fill(torch.arange(VOCAB) % 2 == 1, -torch.inf)

    def after_three(ids, scores, **kwargs):
        kept.append(int(scores[-1].isfinite().sum()))
        return torch.tensor([len(scores) == 3])

    output = model.generate(
        torch.tensor([[3]]), do_sample=True, top_k=4, max_new_tokens=9, output_scores=True,
        return_dict_in_generate=True, logits_processor=[only_even], stopping_criteria=[after_three],
    )  # fmt: skip
    assert kept == [4, 4, 4]
    assert (output.sequences[0, 1:] % 2 == 0).all()


def test_embeddings_count_towards_the_step(model):
    embeds = torch.zeros(1, 5, 16)
    output = model.generate(inputs_embeds=embeds, do_sample=True, max_new_tokens=10, seed=2)
    assert output[0].tolist() == by_hand([3] * 5, seed=2, top_k=50)


@pytest.mark.usefixtures("portable")
def test_embeddings_count_as_positions_that_no_penalty_sees(model):
    options = {"do_sample": True, "max_new_tokens": 1, "seed": 2}
    options |= {"inputs_embeds": torch.zeros(1, 5, 16)}
    penalised = model.generate(**options, repetition_penalty=9.0, penalty_window=9, logprobs=0)
    assert torch.equal(penalised.sequences, model.generate(**options))


def test_an_encoder_decoder_counts_the_decoders_tokens():
    config = transformers.T5Config(
        vocab_size=VOCAB, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2,
        decoder_start_token_id=PAD,
    )  # fmt: skip
    model = enable(transformers.T5ForConditionalGeneration(config).eval())
    output = model.generate(
        **padded(PROMPTS), do_sample=True, temperature=9.0, top_k=0, max_new_tokens=1, seed=3,
        output_logits=True, return_dict_in_generate=True,
    )  # fmt: skip
    due = tokendraw.sample(output.logits[0], temperature=9.0, seed=3, step=1).tokens
    assert torch.equal(output.sequences[:, 1], due)


def test_unseeded_calls_differ_and_follow_manual_seed(model):
    torch.manual_seed(1)
    first, second = generate(model, PROMPTS), generate(model, PROMPTS)
    torch.manual_seed(1)
    assert generate(model, PROMPTS) == first != second


def test_threads_can_share_a_model(model):
    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(lambda seed: generate(model, PROMPTS[:1], seed=seed)[0], range(3)))
    assert found == [by_hand(PROMPTS[0], seed=seed, top_k=50) for seed in range(3)]


def test_a_copy_of_the_model_generates_with_its_own_weights():
    clone = copy.deepcopy(enable(tiny_llama()))
    clone.lm_head.weight.data.fill_(torch.nan)
    with pytest.raises(tokendraw.SamplingError, match="NAN"):
        generate(clone, PROMPTS, seed=1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_beams": 2}, "cannot do beam search"),
        ({"num_beams": 2, "do_sample": False, "dry_multiplier": 1}, "search with dry_multiplier"),
        ({"presence_penalty": 1, "output_scores": True, "return_dict_in_generate": True}, "show"),
        ({"custom_generate": print}, "cannot do custom_generate"),
        ({"cache_implementation": "paged"}, "cannot do continuous batching"),
        ({"seed": [1, 2]}, "seed has 2 values for 3 prompts"),
        ({"seed": 1.5}, "seed=1.5"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(model, options, message):
    with pytest.raises(ValueError, match=message):
        generate(model, PROMPTS, **options)


def test_greedy_beam_search_runs_as_it_does_in_transformers(model):
    options = {"do_sample": False, "num_beams": 3, "presence_penalty": 0.0}
    ours = generate(model, PROMPTS, **options)
    assert ours == generate(disable(model), PROMPTS, do_sample=False, num_beams=3)


def test_continuous_batching_is_refused_before_it_can_sample(model):
    with pytest.raises(ValueError, match="continuous batching with a seed"):
        model.generate_batch(PROMPTS, seed=1)
    config = transformers.GenerationConfig(do_sample=True)
    with pytest.raises(ValueError, match="continuous batching with do_sample"):
        model.generate_batch(PROMPTS, config)
    with pytest.raises(ValueError, match="continuous batching with do_sample"):
        model.init_continuous_batching(generation_config=config)


def test_a_loop_that_passes_us_by_is_refused():
    class OwnLoop(transformers.LlamaForCausalLM):
        def generate(self, inputs=None, **kwargs):
            return inputs

    with pytest.raises(ValueError, match="a loop of its own"):
        enable(OwnLoop(tiny_llama().config)).generate(torch.tensor([[3]]), do_sample=True)


@pytest.mark.usefixtures("portable")
def test_a_seed_and_our_settings_may_stand_in_a_config(model):
    ours = {"seed": 4, "presence_penalty": 2.0, "logit_bias": {"5": 3}}
    due = generate(model, PROMPTS, **ours)
    config = transformers.GenerationConfig(do_sample=True, max_new_tokens=10, **ours)
    assert model.generate(**padded(PROMPTS), generation_config=config)[:, 6:].tolist() == due
    model.generation_config.update(allow_custom_entries=True, **ours)
    assert generate(model, PROMPTS) == due != generate(model, PROMPTS, seed=5)


def with_history(prompt, **settings):
    output = []
    for _ in range(10):
        logits, ids = TABLE[[*prompt, *output][-1]][None], {"output_ids": output}
        output += tokendraw.sample(logits, prompt_ids=prompt, **ids, **settings).tokens.tolist()
    return output


@pytest.mark.parametrize(
    "settings",
    [
        {"frequency_penalty": 2, "logit_bias": {"0": False, "7": 6}, "sample_index": 3},
        {"repetition_penalty": 9.0, "penalty_window": 3, "temperature": 0.3},
        {"dry_multiplier": 9, "dry_allowed_length": 1, "temperature": 0.1},
        {"top_n_sigma": 2, "xtc_probability": 0.5, "order": "llama.cpp", "temperature": 3.0},
        {"allowed_token_ids": range(2, 9), "banned_sequences": [[4, 5], [3, 6]]},
        {"thinking_budget": 3, "thinking_start_ids": [4], "thinking_end_ids": [70, 71]},
        {"watermark": tokendraw.Watermark(key=5)},
    ],
    ids=lambda settings: "-".join(settings),
)
@pytest.mark.usefixtures("portable")
def test_each_of_our_settings_sees_the_unpadded_history(model, settings):
    found = generate(model, PROMPTS, seed=1, **settings)
    due = [with_history(p, seed=1, top_k=50, backend="reference", **settings) for p in PROMPTS]
    assert found == due != generate(model, PROMPTS, seed=1)


@pytest.mark.usefixtures("portable")
def test_min_tokens_holds_back_the_end_token_of_a_greedy_row(model):
    end = generate(model, PROMPTS[:1], do_sample=False)[0][0]
    found = generate(model, PROMPTS[:1], do_sample=False, eos_token_id=end, min_tokens=10)[0]
    assert len(found) == 10 and end not in found


@pytest.mark.usefixtures("portable")
def test_logprobs_and_masks_come_back_and_are_blank_past_a_rows_end(model):
    options = {"seed": [1, 2, 3], "temperature": 3.0, "top_k": 9}
    free = generate(model, PROMPTS, **options)
    end = next(token for token in free[1][1:8] if token not in (*free[0], *free[2], PAD))
    output = model.generate(
        **padded(PROMPTS), **options, do_sample=True, max_new_tokens=10, eos_token_id=end,
        logprobs=2, logprobs_mode="processed", mask_width=4, output_logits=True,
    )  # fmt: skip
    tokens = output.sequences[:, 6:].clone()
    tokens[1, free[1].index(end) + 1 :] = -100
    logits = torch.stack(output.logits, 1)
    due = tokendraw.score(logits, tokens, temperature=3.0, masks=output.masks)
    torch.testing.assert_close(output.logprobs, due)
    assert torch.equal(output.masks.counts.view(3, 10), (tokens >= 0) * 9)
    assert torch.equal(output.top_ids, logits.topk(2).indices.where(tokens[..., None] >= 0, -1))
    assert output.scores is None


def test_off_the_host_a_failure_is_raised_at_the_end(model, monkeypatch):
    monkeypatch.setattr("tokendraw.integrations.transformers.draw._is_on_host", lambda _: False)
    lengths = []

    def spoil_one(ids, scores):
        lengths.append(ids.shape[1])
        return scores.index_fill(0, torch.tensor(1), torch.nan) if len(lengths) == 3 else scores

    with pytest.raises(tokendraw.SamplingError, match="row 1: NAN"):
        generate(model, PROMPTS, logits_processor=[spoil_one])
    assert len(lengths) == 10


@pytest.mark.parametrize("drafter", ["same", "other", "lookup"])
@pytest.mark.parametrize("settings", [{}, {"presence_penalty": 0.5, "repetition_penalty": 1.1}])
@pytest.mark.usefixtures("portable")
def test_a_seed_gives_the_same_text_and_logprobs_with_any_drafter(model, drafter, settings):
    options = {"do_sample": True, "seed": 3, "max_new_tokens": 24, "logprobs": 0, **settings}
    prompt, passes = torch.tensor([[*range(2, VOCAB), 5]]), []
    plain = model.generate(prompt, **options)
    assistant = tiny_llama() if drafter == "other" else copy.deepcopy(model)
    assistant.generation_config.update(assistant_confidence_threshold=0, num_assistant_tokens=5)
    drafts = (
        {"prompt_lookup_num_tokens": 3} if drafter == "lookup" else {"assistant_model": assistant}
    )
    model.register_forward_hook(lambda *_: passes.append(1))
    assisted = model.generate(prompt, **options, **drafts)
    assert torch.equal(assisted.sequences, plain.sequences)
    torch.testing.assert_close(assisted.logprobs, plain.logprobs)
    if drafter == "same":  # it shares the noise, so every draft is accepted
        assert len(passes) == 4


@pytest.mark.parametrize(("proposed", "verified"), [(5, [5, 5, 5]), (90, [64, 34])])
@pytest.mark.usefixtures("portable")
def test_each_round_of_drafts_is_one_call_of_verify(model, monkeypatch, proposed, verified):
    widths, verify = [], PortableSampler.verify

    def counted(self, logits, batch):
        widths.append(batch.drafts.tokens.shape[1])
        return verify(self, logits, batch)

    monkeypatch.setattr(PortableSampler, "verify", counted)
    options = {"seed": 3, "max_new_tokens": sum(verified) + len(verified), "mask_width": 4}
    options |= {"inputs": torch.tensor(PROMPTS[:1]), "do_sample": True}
    assistant = copy.deepcopy(model)
    assistant.generation_config.update(
        assistant_confidence_threshold=0, num_assistant_tokens=proposed
    )
    assisted, plain = (
        model.generate(**options, assistant_model=assistant),
        model.generate(**options),
    )
    assert widths == verified
    assert torch.equal(assisted.sequences, plain.sequences)
    assert assisted.masks.tolist() == plain.masks.tolist()


def test_the_scores_are_the_same_with_a_drafter(model):
    options = {"do_sample": True, "seed": 3, "max_new_tokens": 9, "top_k": 5, "temperature": 2.0}
    options |= {"output_scores": True, "return_dict_in_generate": True}
    plain = model.generate(torch.tensor(PROMPTS[:1]), **options)
    assisted = model.generate(
        torch.tensor(PROMPTS[:1]), **options, assistant_model=copy.deepcopy(model)
    )
    torch.testing.assert_close(assisted.scores, plain.scores)


def test_a_repeated_prompt_under_one_seed_gets_a_warning(model, recwarn):
    generate(model, PROMPTS[:1] * 2, seed=[1, 1])
    generate(model, PROMPTS, seed=1, num_return_sequences=2)
    assert not [caught for caught in recwarn if "repeated" in str(caught.message)]
    with pytest.warns(UserWarning, match="num_return_sequences"):
        found = generate(model, PROMPTS[:1] * 4, seed=1)
    assert found == [by_hand(PROMPTS[0], seed=1, top_k=50)] * 4


@pytest.fixture
def pipeline(model):
    tokenizers = pytest.importorskip("tokenizers")
    core = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({f"t{i}": i for i in range(VOCAB)}, "t2")
    )
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="t0", eos_token="t1", padding_side="left"
    )
    pipe = transformers.pipeline("text-generation", model=model, tokenizer=tokenizer, device="cpu")
    return partial(pipe, do_sample=True, temperature=2.0, max_new_tokens=6)


def test_a_pipeline_gives_each_prompt_its_seed_in_any_batches(pipeline):
    prompts, seeds = ["t5 t9", "t8", "t5 t9", "t6 t6 t7"], [1, 2, 3, 4]
    due = [pipeline(prompt, seed=seed) for prompt, seed in zip(prompts, seeds, strict=True)]
    for size in (1, 2, 3, 4):
        assert pipeline(prompts, seed=seeds, batch_size=size) == due
    assert list(pipeline((prompt for prompt in prompts), seed=seeds, batch_size=2)) == due
    with pytest.raises(ValueError, match="seed has 2 values for 4 prompts"):
        pipeline(prompts, seed=seeds[:2], batch_size=2)
    with pytest.warns(UserWarning, match="repeated"):
        pipeline(prompts, seed=1)


@pytest.mark.usefixtures("portable")
def test_a_pipeline_takes_our_settings_and_hands_on_the_logprobs(pipeline):
    ours = {"allowed_token_ids": [7], "logprobs": 0, "logprobs_mode": "processed"}
    (answer,) = pipeline("t5", return_full_text=False, **ours)
    assert answer["generated_text"].split() == ["t7"] * 6
    assert answer["logprobs"] in ([0] * 6, [[0] * 6])  # older pipelines keep the rows' axis


def test_disable_brings_beam_search_back(model):
    assert len(generate(disable(model), PROMPTS, num_beams=2)) == 3


def test_only_a_generating_model_can_be_enabled():
    with pytest.raises(ValueError, match="Linear is not a transformers model"):
        enable(torch.nn.Linear(1, 1))


def test_a_real_model_draws_each_token_from_its_logits_and_stops_at_a_string():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    model = enable(transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32))
    inputs = tokenizer(["Once upon a", "The best thing about the sea is"], padding=True)
    inputs = inputs.convert_to_tensors("pt")
    settings = {"temperature": 0.9, "top_k": 50, "top_p": 0.95, "seed": [11, 12]}
    options = {"do_sample": True, "max_new_tokens": 4, **settings}
    output = model.generate(**inputs, **options, output_logits=True, return_dict_in_generate=True)
    tokens, lengths = output.sequences[:, -4:], inputs.attention_mask.sum(1)
    for step, logits in enumerate(output.logits):
        due = tokendraw.sample(logits, step=lengths + step, backend="reference", **settings)
        assert torch.equal(tokens[:, step], due.tokens)

    stops = [tokenizer.decode(token) for token in tokens[:, 1]]
    stopped = model.generate(**inputs, **options, stop_strings=stops, tokenizer=tokenizer)
    assert torch.equal(stopped, output.sequences[:, :-2])


@pytest.mark.cuda
@pytest.mark.parametrize("settings", [{"top_p": 0.9}, {"presence_penalty": 0.5, "logprobs": 2}])
def test_a_step_waits_for_the_gpu_no_more_than_a_greedy_one_of_transformers(settings):
    model, inputs = tiny_llama().cuda(), {k: v.cuda() for k, v in padded(PROMPTS).items()}

    def waits(steps, **options):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                model.generate(**inputs, **options, max_new_tokens=steps, eos_token_id=[VOCAB])
            finally:
                torch.cuda.set_sync_debug_mode("default")
        return sum("synchronizing CUDA operation" in str(one.message) for one in caught)

    def in_20_steps(**options):
        waits(2, **options)  # compiles
        return waits(30, **options) - waits(10, **options)

    theirs = in_20_steps()
    enable(model)
    assert waits(2, do_sample=True) > 0  # the check at the end, which shows that waits are counted
    assert in_20_steps(do_sample=True, seed=[1, 2, 3], **settings) == theirs


@pytest.mark.cuda
def test_on_a_gpu_a_seed_gives_the_cpus_text_with_any_drafter():
    model, prompt = enable(tiny_llama()), torch.tensor([[*range(2, VOCAB), 5]])
    options = {"do_sample": True, "seed": 3, "max_new_tokens": 24, "top_k": 0}
    due, helper = model.generate(prompt, **options).tolist(), tiny_llama()
    helper.generation_config.update(assistant_confidence_threshold=0)
    for drafts in (
        {},
        {"prompt_lookup_num_tokens": 3},
        {"assistant_model": helper},
        {"assistant_model": copy.deepcopy(helper).cuda()},
    ):
        assert model.cuda().generate(prompt.cuda(), **options, **drafts).tolist() == due, drafts
