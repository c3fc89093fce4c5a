"""Stream text from a Hugging Face model or a local folder."""

from __future__ import annotations

import argparse
import sys
import time
from collections.abc import Collection, Iterator
from dataclasses import fields, replace
from typing import TYPE_CHECKING

import tokendraw

from ..interface.limits import MAX_HISTORY
from ..interface.orders import DEFAULT_ORDER, NAMED_LISTS, ORDERS
from .extras import require_extra
from .options import DTYPES, choose_device, positive
from .output import note, progress
from .streaming import TextStream, Transcript
from .watermark_options import OPTIONS, add_watermark_options, read_watermark

if TYPE_CHECKING:
    from .model import Model

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("prompts", nargs="+", metavar="PROMPT", help="several prompts run as one batch")
    add("--model", default=DEFAULT_MODEL, help="a name or a folder (default: %(default)s)")
    add("--raw", action="store_true", help="continue the prompt, without the chat template")
    add("--max-tokens", type=positive, default=128, metavar="N", help="default: %(default)s")
    add("--min-tokens", type=positive, metavar="N", dest="least", help="do not stop before N")
    add("--stop-id", type=int, action="append", metavar="ID", help="stop at this token as well")
    add("--device", help="default: the accelerator if there is one, else cpu")
    add("--dtype", choices=DTYPES, help="default: float32 on the CPU, else the model's own")
    add("--backend", metavar="NAME", help="default: the best one for the device")
    add("--screen", action="store_true", help="read an int8 copy of the output layer first")
    add = parser.add_argument_group("sampling").add_argument
    add("--temperature", type=float, default=1.0, metavar="T", help="0 is greedy (default: 1)")
    add("--top-k", type=int, metavar="K", help="keep the K likeliest tokens")
    add("--top-p", type=float, default=1.0, metavar="P", help="keep the likeliest, up to mass P")
    add("--min-p", type=float, default=0.0, metavar="P", help="keep those P times the likeliest")
    add("--seed", type=int, help="default: a fresh one for each prompt")
    add("--sample-index", type=int, default=0, metavar="N", help="another sample of the same seed")
    add("--typical-p", type=float, metavar="P", help="keep the most typical, up to mass P")
    add("--top-n-sigma", type=float, metavar="N", help="keep those within N deviations of the top")
    add("--xtc-probability", type=float, metavar="P", help="how often to drop the top choices")
    add("--xtc-threshold", type=float, metavar="P", help="what is a top choice (default: 0.1)")
    add("--order", choices=(*ORDERS, *NAMED_LISTS), default=DEFAULT_ORDER, help="of filters")
    add = parser.add_argument_group("repetition").add_argument
    add("--repetition-penalty", type=float, metavar="X", help="shrinks the logits of seen tokens")
    add("--frequency-penalty", type=float, metavar="X", help="subtracted for each use of a token")
    add("--presence-penalty", type=float, metavar="X", help="subtracted once a token is used")
    add("--penalty-window", type=int, metavar="N", help="those three see the last N tokens")
    add("--no-repeat-ngram-size", type=int, metavar="N", help="never repeat N tokens in a row")
    add("--dry-multiplier", type=float, metavar="X", help="penalise long repeats, such as by 0.8")
    group = parser.add_argument_group("watermark")
    group.add_argument("--watermark", action="store_true", dest="marked", help="mark the text")
    add_watermark_options(group)


def generate(
    model: Model,
    sampler: tokendraw.Sampler,
    prompts: list[list[int]],
    params: tokendraw.SamplingParams,
    max_tokens: int,
    stop_ids: Collection[int],
) -> Iterator[tuple[int, int | None]]:
    """An engine's loop. Yields (row, token) as tokens come, and (row, None) as a row ends."""
    requests = tokendraw.RequestTable(sampler.config, sampler.device)
    slots = [requests.add(params, prompt) for prompt in prompts]
    logits = model.prefill(prompts)
    for count in range(1, max_tokens + 1):
        batch = requests.batch(slots)
        result = model.sample(sampler, logits, batch)
        requests.commit(batch, result)
        for row, token in enumerate(result.check().tokens.tolist()):
            if slots[row] not in requests:
                continue
            if token not in stop_ids:
                yield row, token
            if token in stop_ids or count == max_tokens:
                requests.remove(slots[row])
                slots[row] = -1  # the row stays in the model's cache, as padding
                yield row, None
        if not requests:
            return
        logits = model.decode(result.tokens)


def run(args: argparse.Namespace) -> int:
    # All that can be refused without the model is refused before it is downloaded.
    names = [field.name for field in fields(tokendraw.SamplingParams) if field.name in args]
    params = tokendraw.SamplingParams(**{name: getattr(args, name) for name in names})
    marked = args.marked or any(getattr(args, name) is not None for name in OPTIONS)
    watermark = read_watermark(args) if marked else None
    if marked and params.temperature == 0:
        raise ValueError("greedy text cannot carry a watermark; give a temperature above 0")
    require_extra("generate", "transformers")
    device = choose_device(args.device)
    tokendraw.select_backend(device, backend=args.backend)

    progress(f"loading {args.model}")
    from .model import Model

    model = Model(args.model, device, args.dtype)
    prompts = [model.encode(prompt, raw=args.raw) for prompt in args.prompts]
    max_tokens = model.fit(max(map(len, prompts)), args.max_tokens)
    for token in args.stop_id or ():
        if not 0 <= token < model.vocab_size:
            raise ValueError(f"--stop-id {token} is not an id from 0 to {model.vocab_size - 1}")
    stop_ids = {*model.stop_ids, *(args.stop_id or ())}
    if args.least:
        held_back = [token for token in stop_ids if token < model.vocab_size]
        params = replace(params, min_tokens=args.least, stop_token_ids=held_back)

    config = tokendraw.SamplerConfig(
        vocab_size=model.vocab_size,
        max_requests=len(prompts),
        dtypes=[model.dtype],
        features=params.features(),
        order=args.order,
        max_history=min(max(map(len, prompts)) + max_tokens, MAX_HISTORY),
        watermark=watermark,
    )
    backend = tokendraw.select_backend(device, config, backend=args.backend).name
    sampler = tokendraw.create_sampler(device, config, backend=backend)
    progress(f"warming up the backend {backend}")
    sampler.warmup()
    screened = args.screen and model.screen(sampler, backend)
    if args.screen and not screened:
        note("--screen does not apply to this model, batch or settings; computing every logit")

    streams = [TextStream(model.text, prompt) for prompt in prompts]
    transcript = Transcript(args.prompts, sys.stdout)
    count, start = 0, time.perf_counter()
    for row, token in generate(model, sampler, prompts, params, max_tokens, stop_ids):
        if token is None:
            transcript.write(row, streams[row].finish(), last=True)
        else:
            transcript.write(row, streams[row].push(token))
            count += 1
    seconds = time.perf_counter() - start
    speed = f"{count / seconds:.1f} tokens a second" + ", screened" * screened
    note(f"[{count} tokens in {seconds:.1f} s, {speed}, backend {backend} on {device}]")
    return 0
