"""Starts a real SGLang with the plugin, and holds every token and report to the reference's."""

import argparse
import asyncio
import json
import math
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from copy import deepcopy
from urllib.request import ProxyHandler, Request, build_opener

import torch
from engine_model import TABLE, VOCAB, save_model

import tokendraw
from tokendraw.integrations.importing import after_import

LENGTH = 12
LOWEST = torch.finfo(torch.float32).min
DIGITS = list(b"0123456789")
LOGPROBS = {"return_logprob": True, "top_logprobs_num": 3}
MASK = {"return_sampling_mask": True}
SUPPORT = MASK | {"sampling_logprobs_mode": "support"}
# Each has its sampling parameters, and the rest of the request.
SEEDED = [
    ({"temperature": 0}, LOGPROBS),
    ({"temperature": 0}, SUPPORT),
    ({"temperature": 1.3}, {}),
    ({"temperature": 0.8, "top_p": 0.9}, LOGPROBS | {"top_logprobs_num": 40}),
    ({"temperature": 1.5, "top_k": 4, "top_p": 0.5}, LOGPROBS | SUPPORT),
    ({"top_k": 200, "top_p": 0.8, "min_p": 0.1}, MASK),
    ({"min_p": 0.2}, LOGPROBS | {"token_ids_logprob": [7, 255, 7]}),
    ({"top_k": 9, "frequency_penalty": 1.5, "presence_penalty": 0.5}, LOGPROBS),
    ({"top_p": 0.95, "logit_bias": {"40": 6.0, "98": -20.0}}, LOGPROBS),
]
GRAMMAR = ({"regex": "[0-9]{20}", "top_p": 0.9}, LOGPROBS | {"top_logprobs_num": 12})
UNSEEDED = [({"temperature": 2.0, "top_k": 50}, LOGPROBS | SUPPORT)] * 4


# SGLang's batch-invariant kernels need an accelerator, and this model is exact without them. Each
# scheduler runs these lines too, as it is spawned.
if "--deterministic" in sys.argv and "--gpu" not in sys.argv:
    after_import(
        "sglang.srt.batch_invariant_ops",
        lambda ops: setattr(ops, "enable_batch_invariant_mode", lambda: None),
    )
    after_import(
        "sglang.srt.arg_groups.choices",
        lambda choices: choices.DETERMINISTIC_ATTENTION_BACKEND_CHOICES.append("torch_native"),
    )


def body(index, settings, rest, seeded=True):
    prompt = [50 + index, *range(60, 60 + 4 * index), ord("t")] if seeded else [50]
    settings = settings | {"max_new_tokens": LENGTH, "ignore_eos": True}
    seed = {"sampling_seed": index - 2} if seeded else {}
    return {"input_ids": prompt, "sampling_params": settings | seed, **rest}


def check(request, answer):
    def close(found, due):
        said = f"{found} for {due} in {request}"
        torch.testing.assert_close(torch.tensor(found), due, atol=1e-4, rtol=0, msg=said)

    settings, prompt = request["sampling_params"], request["input_ids"]
    tokens, meta = answer["output_ids"], answer["meta_info"]
    assert len(tokens) == LENGTH, answer
    for place, token in enumerate(tokens):
        logits = TABLE[(prompt + tokens[:place])[-1]].float()
        counts = torch.tensor(tokens[:place], dtype=torch.int64).bincount(minlength=VOCAB)
        logits -= settings.get("frequency_penalty", 0) * counts
        logits -= settings.get("presence_penalty", 0) * (counts > 0)
        for biased, bias in settings.get("logit_bias", {}).items():
            logits[int(biased)] += bias
        if "regex" in settings:
            logits[[other for other in range(VOCAB) if other not in DIGITS]] = -math.inf
        filters = {
            n: settings[n] for n in ("temperature", "top_k", "top_p", "min_p") if n in settings
        }
        seed = settings.get("sampling_seed")
        due = tokendraw.sample(
            logits[None], **filters, seed=seed or 0, step=len(prompt) + place, order="sglang",
            mask_width=VOCAB, backend="reference",
        )  # fmt: skip
        support = due.masks.tolist()[0]
        assert token in support if seed is None else token == due.tokens.item(), (request, place)

        logprobs = (logits / (settings.get("temperature", 1) or 1)).log_softmax(0).clamp(min=LOWEST)
        if request.get("return_logprob"):
            top = meta["output_top_logprobs"][place]
            named = (
                meta["output_token_ids_logprobs"][place] if "token_ids_logprob" in request else []
            )
            for value, listed, _ in [meta["output_token_logprobs"][place], *top, *named]:
                close(value, logprobs[listed])
            close([entry[0] for entry in top], logprobs.topk(request["top_logprobs_num"]).values)
            assert len({entry[1] for entry in top}) == len(top)
            assert [entry[1] for entry in named] == request.get("token_ids_logprob", [])
        if request.get("return_sampling_mask"):
            mask = meta["output_token_sampling_mask"][place]
            assert sorted(mask) == support, (request, place)
            reported = mask if "sampling_logprobs_mode" in request else token
            kept = logprobs[reported] - logprobs[support].logsumexp(0)
            close(meta["output_token_sampling_logprobs"][place], kept)


def run(send, args):
    seeded = [body(index, *case) for index, case in enumerate([*SEEDED, GRAMMAR])]
    unseeded = [body(0, *case, seeded=False) for case in UNSEEDED]
    plain = [body(index, settings, {}) for index, (settings, _) in enumerate(SEEDED)]
    for name, batches in {
        "mixed": [seeded + unseeded],
        "alone": [[request] for request in seeded],
        "without reports": [plain],
        "unseeded": [unseeded],
    }.items():
        for requests in batches:
            answers = send(requests)
            for request, answer in zip(requests, answers, strict=True):
                check(request, answer)
        print("ok:", name, flush=True)
    texts = {tuple(answer["output_ids"]) for answer in answers}
    assert len(texts) == (1 if args.deterministic else len(unseeded)), texts  # it seeds all with 42


@contextmanager
def engine(options, resolve_first):
    import sglang
    from sglang.srt.managers.io_struct import GenerateReqInput
    from sglang.srt.server_args import ServerArgs

    if resolve_first:  # as `launch_server(ServerArgs(...))` does, before any plugin has loaded
        (server_args := ServerArgs(**options)).resolve_once()
        options = {"server_args": server_args}
    started = sglang.Engine(**options)

    async def send(requests):
        generate = started.tokenizer_manager.generate_request  # `Engine.generate` asks for no masks
        streams = [generate(GenerateReqInput(**deepcopy(request)), None) for request in requests]
        return await asyncio.gather(*map(anext, streams))

    try:
        yield lambda requests: started.loop.run_until_complete(send(requests))
    finally:
        started.shutdown()


@contextmanager
def server(options):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "sglang.launch_server", "--host=127.0.0.1", f"--port={port}"]
    for name, value in options.items():
        command.append(f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}"))
    process = subprocess.Popen([*command, "--skip-server-warmup"], start_new_session=True)

    def fetch(path, request=None):
        data, headers = (
            request and json.dumps(request).encode(),
            {"Content-Type": "application/json"},
        )
        url = f"http://127.0.0.1:{port}/{path}"
        with build_opener(ProxyHandler({})).open(Request(url, data, headers), timeout=600) as reply:
            return json.load(reply)

    try:
        info = None
        while info is None:
            assert process.poll() is None, "the server has stopped"
            time.sleep(1)
            with suppress(OSError):
                info = fetch("server_info")
        assert info["sampling_backend"] == "tokendraw"
        with ThreadPoolExecutor(32) as pool:
            yield lambda requests: list(pool.map(lambda each: fetch("generate", each), requests))
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for flag in ("serve", "resolve-first", "deterministic", "gpu"):
        parser.add_argument(f"--{flag}", action="store_true")
    parser.add_argument("--options", type=json.loads, default={}, help="more of SGLang's, as JSON")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        save_model(folder)
        os.environ.update(  # nothing listens beyond loopback
            SGLANG_HOST_IP="127.0.0.1",
            GLOO_SOCKET_IFNAME="lo",
            NCCL_SOCKET_IFNAME="lo",
            SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE=f"file://{folder}/store",
        )
        options = {
            "model_path": folder, "sampling_backend": "tokendraw", "dtype": "bfloat16",
            "device": "cpu", "attention_backend": "torch_native", "max_total_tokens": 2048,
            "chunked_prefill_size": 16, "log_level": "warning",
        }  # fmt: skip
        if args.gpu:  # with what SGLang has in torch and Triton, so that a shim will do
            options |= {
                "device": "cuda", "attention_backend": "triton", "mem_fraction_static": 0.95,
                "disable_prefill_cuda_graph": True, "cuda_graph_max_bs_decode": 16,
            }  # fmt: skip
            os.environ.update(
                SGLANG_FORCE_FUSED_OP_BACKEND="torch",
                SGLANG_ENABLE_JIT_DEEPGEMM="0",
                SGLANG_IS_FLASHINFER_AVAILABLE="false",
                SGLANG_SKIP_SGL_KERNEL_VERSION_CHECK="1",
            )
        if args.deterministic:
            options["enable_deterministic_inference"] = True
        options |= args.options
        with server(options) if args.serve else engine(options, args.resolve_first) as send:
            run(send, args)
    print("passed")


if __name__ == "__main__":
    main()
