"""Runs a real vLLM engine on the CPU with the plugin, and checks every token. See docs/vllm.md.

The model's logits are an exact function of the last token, so they are equal in any batch, and
the reference backend can say what each request is due.
"""

import argparse
import os
import sys
import tempfile
from types import SimpleNamespace

os.environ.update(
    TOKENDRAW_VLLM="1",
    VLLM_NO_USAGE_STATS="1",
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    VLLM_ENABLE_V1_MULTIPROCESSING="0",
    VLLM_CPU_KVCACHE_SPACE="1",
    VLLM_CPU_OMP_THREADS_BIND="nobind",
    TORCHDYNAMO_DISABLE="1",
)

import torch
import transformers

import tokendraw

VOCAB, END, TOKENS = 256, 1, 8
TABLE = (torch.randn(VOCAB, VOCAB, generator=torch.Generator().manual_seed(0)) * 2).bfloat16()
TABLE[:, END] = -40
TABLE[range(20, 24), [21, 22, 23, 20]] = 9  # a likely loop, so that some drafts are right
LOOP = [20, 21, 22, 23] * 3
REQUESTS = [
    (range(2, 45), {"seed": 1}),
    ([7, 8, 9], {"seed": 2, "temperature": 0.7, "top_p": 0.9}),
    (range(50, 77), {"seed": -3, "temperature": 1.5, "top_k": 12, "logprobs": 3}),
    ([5], {"temperature": 0, "logprobs": 3}),
    (LOOP, {"seed": 2**63 - 1, "top_k": 40, "top_p": 0.95, "logprobs": 3}),
    (LOOP * 2, {"seed": 6, "repetition_penalty": 1.2, "frequency_penalty": 0.25}),
    ([9, 4], {"seed": 7, "allowed_token_ids": list(range(100, 140)), "presence_penalty": 1.0}),
]
NOT_WITH_DRAFTS = [  # vLLM itself refuses these settings then
    (range(90, 110), {"seed": 8, "temperature": 2.0, "min_p": 0.2, "logprobs": 3}),
    ([3, 3], {"seed": 9, "logit_bias": {30: 6.0, 31: 6.0}}),
]


def save_model(folder):
    """One-hot embeddings and layers that add nothing, so that the head looks up `TABLE`."""
    config = transformers.LlamaConfig(
        vocab_size=VOCAB, hidden_size=VOCAB, intermediate_size=64, num_hidden_layers=1,
        num_attention_heads=4, max_position_embeddings=128, rms_norm_eps=1e-12, eos_token_id=END,
    )  # fmt: skip
    model = transformers.LlamaForCausalLM(config).requires_grad_(False)
    model.model.embed_tokens.weight.copy_(torch.eye(VOCAB) * 16)
    model.model.layers[0].self_attn.o_proj.weight.zero_()
    model.model.layers[0].mlp.down_proj.weight.zero_()
    model.lm_head.weight.copy_(TABLE.T / 16)
    model.save_pretrained(folder)


def interpret_triton():
    """V2 needs Triton, which vLLM allows on the CPU only if it lists a CPU backend."""
    os.environ["TRITON_INTERPRET"] = "1"
    from triton.backends import backends

    backends["cpu"] = SimpleNamespace(driver=None)
    import vllm.triton_utils  # noqa: F401

    del backends["cpu"]


def draft_the_likeliest(worker):
    """V2's n-gram kernel does not run in the interpreter, so its drafts come from `TABLE`."""
    runner, likeliest = worker.model_runner, TABLE.argmax(1)

    def propose(input_batch, *args, **kwargs):
        first = likeliest[runner.req_states.last_sampled_tokens.view(-1)[input_batch.idx_mapping]]
        return torch.stack([first, likeliest[first]], 1)

    runner.speculator.propose = propose


def due_steps(prompt, settings, mode):
    output = []
    for _ in range(TOKENS):
        history = {"prompt_ids": list(prompt), "output_ids": list(output)}
        logits = TABLE[[*prompt, *output][-1]][None]
        if mode == "processed" and settings.get("temperature") == 0:
            mode = "raw"  # vLLM reports a greedy row unfiltered
        result = tokendraw.sample(
            logits, **settings, **history, logprobs_mode=mode, backend="reference"
        )
        output.append(int(result.tokens))
        yield result


def check_tokens(label, requests, outputs, args):
    for (prompt, settings), output in zip(requests, outputs, strict=True):
        due = list(due_steps(prompt, settings, "processed" if args.processed else "raw"))
        found, tokens = output.outputs[0], [int(step.tokens) for step in due]
        assert list(found.token_ids) == tokens, (label, settings, found.token_ids, tokens)
        if "logprobs" in settings:
            logprobs = [found.logprobs[i][token].logprob for i, token in enumerate(tokens)]
            chosen = torch.cat([step.logprobs.chosen for step in due])
            torch.testing.assert_close(torch.tensor(logprobs), chosen, atol=1e-4, rtol=0)
    print(f"ok: {label}", flush=True)


def check_engine(llm, args):
    from vllm import SamplingParams

    def generate(requests):
        shared = {"max_tokens": TOKENS, "top_k": VOCAB, "watermarking": False}
        prompts = [{"prompt_token_ids": list(prompt)} for prompt, _ in requests]
        params = [SamplingParams(**shared | settings) for _, settings in requests]
        return llm.generate(prompts, params, use_tqdm=False)

    def texts(outputs):
        return [list(sample.token_ids) for output in outputs for sample in output.outputs]

    requests = REQUESTS if args.drafts else REQUESTS + NOT_WITH_DRAFTS
    if args.masks:  # vLLM then refuses greedy requests, and those without a top_k
        requests = [request for request in requests if request[1].get("temperature") != 0]
    check_tokens("together", requests, generate(requests), args)
    check_tokens("in reverse order", requests[::-1], generate(requests[::-1]), args)
    check_tokens("alone", requests, [generate([request])[0] for request in requests], args)

    unseeded = texts(generate([([5], {"temperature": 2.0})] * 2))
    assert unseeded[0] != unseeded[1], unseeded
    pair = texts(generate([([5], {"seed": 40, "n": 2})]))
    assert pair == texts(generate([([5], {"seed": 40}), ([5], {"seed": 41})])), pair
    stop = int(TABLE[5].argmax())
    held = texts(generate([([5], {"top_k": 1, "min_tokens": 3, "stop_token_ids": [stop]})]))
    assert stop not in held[0][:3], held
    print("ok: unseeded requests, n and min_tokens", flush=True)

    if args.drafts:
        counts = {metric.name: getattr(metric, "value", 0) for metric in llm.get_metrics()}
        drafted = counts["vllm:spec_decode_num_draft_tokens"]
        accepted = counts["vllm:spec_decode_num_accepted_tokens"]
        assert 0 < accepted < drafted, (accepted, drafted)
        print(f"ok: {accepted} of {drafted} drafts were accepted", flush=True)
    if args.masks:
        masks = generate([([5], {"seed": 1, "top_k": 4})])[0].outputs[0].sampling_mask
        kept = TABLE[5].float().sort(descending=True, stable=True).indices[:4].tolist()
        assert sorted(masks.token_ids[0]) == sorted(kept), masks
        print("ok: sampling masks", flush=True)
    if args.watermark:
        # A marked token follows from the key and the context, and so not from the seed.
        marked = [([5], {"seed": seed, "top_k": 50, "watermarking": True}) for seed in (1, 2)]
        outputs = generate(marked + requests)
        check_tokens("beside watermarked requests", requests, outputs[2:], args)
        assert texts(outputs[:1]) == texts(outputs[1:2]) == texts(generate(marked[:1]))
        print("ok: the watermark", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runner", choices=["v1", "v2"])
    parser.add_argument("--chunk", type=int, default=16, help="max_num_batched_tokens")
    parser.add_argument("--dtype", default="bfloat16")
    for flag in ("processed", "drafts", "masks", "watermark"):
        parser.add_argument(f"--{flag}", action="store_true")
    args = parser.parse_args()
    os.environ["VLLM_USE_V2_MODEL_RUNNER"] = str(int(args.runner == "v2"))
    if args.runner == "v2":
        interpret_triton()
    import vllm

    options = {}
    if args.processed:
        options["logprobs_mode"] = "processed_logprobs"
    if args.drafts:
        options["speculative_config"] = {
            "method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_max": 1,
        }  # fmt: skip
    if args.runner == "v2":
        options["kernel_config"] = {"enable_jit_warmup": False}  # the interpreter compiles nothing
    if args.masks:
        options["return_sampling_mask"] = True
    if args.watermark:
        options["watermark_config"] = {"key": 42, "deduplicate_contexts": "none"}
    with tempfile.TemporaryDirectory() as folder:
        save_model(folder)
        llm = vllm.LLM(
            folder, skip_tokenizer_init=True, dtype=args.dtype, enforce_eager=True,
            max_model_len=128, max_num_seqs=6, max_num_batched_tokens=args.chunk,
            enable_prefix_caching=False, disable_log_stats=False, **options,
        )  # fmt: skip
        samplers = llm.collective_rpc(lambda worker: type(worker.model_runner.sampler).__module__)
        assert samplers[0].startswith(f"tokendraw.integrations.vllm.{args.runner}"), samplers
        if args.watermark:  # marked requests use vLLM's top-k, whose kernel cannot be interpreted
            sys.modules["vllm.v1.sample.ops.topk_topp_sampler"].HAS_TRITON = False
        if args.drafts and args.runner == "v2":
            llm.collective_rpc(draft_the_likeliest)
        check_engine(llm, args)
    print(f"passed on vLLM {vllm.__version__}:", *sys.argv[1:])


if __name__ == "__main__":
    main()
