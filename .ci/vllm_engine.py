"""Runs a real vLLM engine with the plugin, and checks all that it returns. See docs/vllm.md.

Every token, logprob, rank and mask is held to the reference backend's. Under V2 that is done again
with vLLM's own code for the edits and the reports, which shows that the two mean the same.
"""

import argparse
import json
import os
import sys
import tempfile
from functools import partial
from types import SimpleNamespace

os.environ.update(
    TOKENDRAW_VLLM="1",
    VLLM_NO_USAGE_STATS="1",
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    VLLM_ENABLE_V1_MULTIPROCESSING="0",
    VLLM_CPU_KVCACHE_SPACE="1",
    VLLM_CPU_OMP_THREADS_BIND="nobind",
    VLLM_USE_FLASHINFER_SAMPLER="0",
    TORCHDYNAMO_DISABLE="1",
)

import torch

ON_GPU = torch.cuda.is_available()


def interpret_triton():
    """V2 needs Triton, which vLLM allows on the CPU only if it lists a CPU backend."""
    os.environ["TRITON_INTERPRET"] = "1"
    from triton.backends import backends

    backends["cpu"] = SimpleNamespace(driver=None)
    import vllm.triton_utils  # noqa: F401

    del backends["cpu"]

    # The interpreter makes integers of a mask with a scalar in it, as in vLLM's grammar kernel.
    from triton.runtime.interpreter import InterpreterBuilder

    store = InterpreterBuilder.create_masked_store
    InterpreterBuilder.create_masked_store = lambda builder, pointers, value, mask, *rest: store(
        builder, pointers, value, SimpleNamespace(data=mask.data.astype(bool)), *rest
    )


if "v2" in sys.argv and not ON_GPU:  # also in the workers' processes, which import this file
    interpret_triton()

import vllm_requests as requests_of  # noqa: E402
from engine_model import END, TABLE, VOCAB, save_model  # noqa: E402


def draft_the_likeliest(worker):
    """V2's n-gram kernel does not run in the interpreter, so its drafts come from `TABLE`."""
    runner, likeliest = worker.model_runner, TABLE.argmax(1)

    def propose(input_batch, *args, **kwargs):
        first = likeliest[runner.req_states.last_sampled_tokens.view(-1)[input_batch.idx_mapping]]
        return torch.stack([first, likeliest[first]], 1)

    runner.speculator.propose = propose


def count_assisted_steps(worker, always):
    """How many steps vLLM's code took part in since the last call."""
    sampler = worker.model_runner.sampler
    if not hasattr(sampler, "edited"):
        sampler.edited, edit = [], sampler.edit
        sampler.edit = lambda *args: sampler.edited.append(None) or edit(*args)
    count, sampler.always_assisted = len(sampler.edited), always
    sampler.edited.clear()
    return count


def screen_any_head():
    """This model's is too small to be screened by default. Returns each screened step's rows."""
    from tokendraw.heads.head import RoutingHead
    from tokendraw.integrations import screening

    os.environ["TOKENDRAW_VLLM_SCREEN"] = "1"
    screening.create_head = partial(screening.create_head, screened_rows=screening.MOST_ROWS)
    screened, fill = [], RoutingHead._fill_screened
    RoutingHead._fill_screened = lambda *args: screened.append(len(args[1])) or fill(*args)
    return screened


def check_weight_update(llm):
    """vLLM's own update of a single weight, which is not one that a head watches."""

    def first_token():
        params = vllm_params({"temperature": 0, "max_tokens": 1})
        return llm.generate({"prompt_token_ids": [5]}, params)[0].outputs[0].token_ids[0]

    weight, due = TABLE.T / 16, int(TABLE[5, 10:60].argmin()) + 10
    assert first_token() != due
    weight[due, 5] = 9
    weights = [("lm_head.weight", weight)]
    llm.collective_rpc("reload_weights", kwargs={"weights_iterator": weights})
    assert first_token() == due
    print("ok: an update of the weights", flush=True)


def check_logprobs(found, step, due, settings):
    row = slice(found.start_indices[step], found.end_indices[step])
    ids, scores, rank = found.token_ids[row], found.logprobs[row], found.ranks[row][0]
    named = settings.get("logprob_token_ids")
    listed = due.named[0] if named else due.top[0]
    expected = torch.cat([due.chosen, listed])
    torch.testing.assert_close(torch.tensor(scores), expected, atol=1e-4, rtol=0)
    assert rank == due.rank.item(), (settings, rank, due.rank)
    assert len(set(ids[1:])) == len(listed) and 0 <= min(ids) <= max(ids) < VOCAB, ids
    if named:
        assert ids[1:] == named, ids
    else:  # vLLM leaves the order of ties open, and so which of the last ones are listed
        clear = listed > listed[-1]
        assert set(torch.tensor(ids[1:])[clear].tolist()) == set(due.top_ids[0, clear].tolist())


def check_outputs(label, requests, outputs, args):
    for (prompt, settings), output in zip(requests, outputs, strict=True):
        due = list(requests_of.due_steps(prompt, settings, args.mode))
        found, tokens = output.outputs[0], [int(step.tokens) for step in due]
        assert list(found.token_ids) == tokens, (label, settings, found.token_ids, tokens)
        for step, result in enumerate(due):
            if result.logprobs is not None:
                check_logprobs(found.logprobs, step, result.logprobs, settings)
            if args.masks:
                kept = result.masks.token_ids[0, : result.masks.counts[0]].tolist()
                assert list(found.sampling_mask.token_ids[step]) == kept, (label, settings, step)
    print(f"ok: {label}", flush=True)


def vllm_params(settings):
    from vllm import SamplingParams
    from vllm.sampling_params import RequestOutputKind, StructuredOutputsParams

    settings = {
        "max_tokens": requests_of.TOKENS, "top_k": VOCAB, "watermarking": False,
        "flat_logprobs": True, "output_kind": RequestOutputKind.FINAL_ONLY, **settings,
    }  # fmt: skip
    if "watermarking" not in SamplingParams.__struct_fields__:  # 0.26 has no watermark
        del settings["watermarking"]
    if regex := settings.pop("regex", None):
        settings["structured_outputs"] = StructuredOutputsParams(regex=regex)
    return SamplingParams(**settings)


def check_engine(llm, args):
    engine = llm.llm_engine

    def generate(requests, preempt_at=None):
        for name, (prompt, settings) in enumerate(requests):
            engine.add_request(str(name), {"prompt_token_ids": list(prompt)}, vllm_params(settings))
        outputs, steps = {}, 0
        while engine.has_unfinished_requests():
            outputs |= {int(output.request_id): output for output in engine.step()}
            if (steps := steps + 1) == preempt_at:
                engine.reset_prefix_cache(reset_running_requests=True)
        return [outputs[name] for name in range(len(requests))]

    def check(label, requests, **options):
        if args.masks:  # vLLM then refuses greedy requests
            requests = [request for request in requests if request[1].get("temperature") != 0]
        check_outputs(label, requests, generate(requests, **options), args)

    def texts(outputs):
        return [list(sample.token_ids) for output in outputs for sample in output.outputs]

    def metric(name):
        return sum(m.value for m in llm.get_metrics() if m.name == f"vllm:{name}")

    def assisted_steps(always=False):
        return sum(llm.collective_rpc(count_assisted_steps, args=(always,)))

    requests = requests_of.REQUESTS + ([] if args.drafts else requests_of.NOT_WITH_DRAFTS)
    if args.runner == "v2":
        assisted, requests = list(requests_of.ASSISTED), requests + requests_of.V2_REQUESTS
        if args.drafts and not args.named_with_drafts:
            requests = [r for r in requests if "logprob_token_ids" not in r[1]]
        (requests if args.mode.startswith("raw") else assisted).append(requests_of.THINKER)
        if args.masks:  # vLLM refuses processors then, and shows a forced token's rivals as kept
            assisted = assisted[:-2]
        assisted_steps()
    check("together", requests)
    check("in reverse order, and preempted", requests[::-1], preempt_at=7)
    assert metric("num_preemptions") > 0
    if args.screen:  # a step is screened only if none of its requests has an edit or a report
        plain = {"seed", "temperature", "top_k", "top_p", "min_p"}
        bare = [(prompt, {n: own[n] for n in plain & own.keys()}) for prompt, own in requests]
        check("screened", bare, preempt_at=7)
    for request in requests[1:6:4]:
        check("alone", [request])
    if args.runner == "v2":
        assert assisted_steps(always=True) == 0
        check("with vLLM's own edits and reports", requests)
        assert assisted_steps() > 0
        for request in assisted:
            check(f"beside {request[1]}", [request, requests[5]])
            assert assisted_steps() > 0

    unseeded = texts(generate([([5], {"temperature": 2.0})] * 2))
    assert unseeded[0] != unseeded[1], unseeded
    pair = texts(generate([([5], {"seed": 40, "n": 2})]))
    assert sorted(pair) == sorted(texts(generate([([5], {"seed": s}) for s in (40, 41)]))), pair
    stop = int(TABLE[5].argmax())
    held = texts(generate([([5], {"top_k": 1, "min_tokens": 3, "stop_token_ids": [stop]})]))
    assert stop not in held[0][:3] and END not in held[0], held
    print("ok: unseeded requests, n and min_tokens", flush=True)

    if args.drafts:
        drafted, accepted = (metric(f"spec_decode_num_{n}_tokens") for n in ("draft", "accepted"))
        assert 0 < accepted < drafted, (accepted, drafted)
        print(f"ok: {accepted} of {drafted} drafts were accepted", flush=True)
    if args.watermark:
        # A marked token follows from the key and the context, and so not from the seed.
        settings = {"top_k": 50, "temperature": 2.0, "watermarking": True}
        marked = [([5], {"seed": seed, **settings}) for seed in (1, 2)]
        outputs = generate(marked + requests[4:6])
        check_outputs("beside watermarked requests", requests[4:6], outputs[2:], args)
        assert texts(outputs[:1]) == texts(outputs[1:2]) == texts(generate(marked[:1]))
        print("ok: the watermark", flush=True)


def engine_options(args):
    options = {"logprobs_mode": args.mode, "tensor_parallel_size": args.workers}
    if args.drafts:
        options["speculative_config"] = {
            "method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_max": 1,
        }  # fmt: skip
    if args.runner == "v2":
        markers = {"reasoning_start_str": "<think>", "reasoning_end_str": "</think>"}
        options |= {"max_logprobs": -1, "reasoning_config": markers}
        options["logits_processors"] = None if args.masks else ["vllm_processor:Ban"]
    if ON_GPU:
        options |= {"kv_cache_memory_bytes": 1 << 28, "gpu_memory_utilization": 0.02}
        options["async_scheduling"] = True
    elif args.runner == "v2":
        options["kernel_config"] = {"enable_jit_warmup": False}  # the interpreter compiles nothing
    if args.masks:
        options["return_sampling_mask"] = True
    if args.watermark:
        options["watermark_config"] = {"key": 42, "deduplicate_contexts": "none"}
    return options | args.options


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runner", choices=["v1", "v2"])
    parser.add_argument("--chunk", type=int, default=16, help="max_num_batched_tokens")
    # The interpreter compares bfloat16s as integers, which spoils vLLM's own ranks.
    parser.add_argument("--dtype", default="bfloat16" if ON_GPU else "float16")
    parser.add_argument("--workers", type=int, default=1, help="tensor_parallel_size")
    parser.add_argument("--options", type=json.loads, default={}, help="JSON, for vllm.LLM")
    for flag in ("processed", "logits", "drafts", "masks", "watermark", "screen"):
        parser.add_argument(f"--{flag}", action="store_true")
    args = parser.parse_args()
    args.mode = ("processed_" if args.processed else "raw_") + (
        "logits" if args.logits else "logprobs"
    )
    os.environ["VLLM_USE_V2_MODEL_RUNNER"] = str(int(args.runner == "v2"))
    screened = screen_any_head() if args.screen else None
    import vllm

    args.named_with_drafts = vllm.__version_tuple__ >= (0, 34)  # earlier ones drop named ids then
    with tempfile.TemporaryDirectory() as folder:
        save_model(folder)
        llm = vllm.LLM(
            folder, dtype=args.dtype, enforce_eager=True, max_model_len=128, max_num_seqs=6,
            max_num_batched_tokens=args.chunk, enable_prefix_caching=False,
            disable_log_stats=False, **engine_options(args),
        )  # fmt: skip
        samplers = llm.collective_rpc(lambda worker: type(worker.model_runner.sampler).__module__)
        assert len(samplers) == args.workers
        assert all(s.startswith(f"tokendraw.integrations.vllm.{args.runner}") for s in samplers)
        if args.watermark and not ON_GPU:  # the kernel of vLLM's top-k cannot be interpreted
            sys.modules["vllm.v1.sample.ops.topk_topp_sampler"].HAS_TRITON = False
        if args.drafts and args.runner == "v2" and not ON_GPU:
            llm.collective_rpc(draft_the_likeliest)
        if args.screen:
            screened.clear()
        check_engine(llm, args)
        if args.screen:
            assert len(screened) > 50 and max(screened) > 1, screened
            print(f"ok: {len(screened)} steps were screened", flush=True)
            check_weight_update(llm)
    print(f"passed on vLLM {vllm.__version__}:", *sys.argv[1:])


if __name__ == "__main__":
    main()
