"""Compile a config's kernels into the cache on disk, as for a container image."""

import argparse

import tokendraw

from ..interface.features import EXTENSIONS, FEATURES, LOGPROBS_MODES
from ..interface.orders import DEFAULT_ORDER, NAMED_LISTS, ORDERS
from .options import DTYPES, choose_device, positive


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, several = parser.add_argument, {"nargs": "+", "action": "extend", "metavar": "NAME"}
    add("--device", help="default: the accelerator if there is one, else cpu")
    add("--backend", metavar="NAME", help="default: the best one for the device")
    add("--vocab-size", type=positive, metavar="N", help="the model's; not needed on the CPU")
    add("--max-requests", type=positive, default=256, metavar="N", help="default: %(default)s")
    add("--dtype", choices=DTYPES, help="of the logits (default: all three)", **several)  # type: ignore[arg-type]
    add("--features", choices=(*FEATURES, *EXTENSIONS), help="%(choices)s", **several)  # type: ignore[arg-type]
    add("--order", choices=(*ORDERS, *NAMED_LISTS), default=DEFAULT_ORDER, help="of filters")
    add(
        "--logprobs-mode",
        choices=LOGPROBS_MODES,
        default="raw",
        metavar="MODE",
        help="default: raw",
    )


def run(args: argparse.Namespace) -> int:
    import torch

    device, features = choose_device(args.device), args.features or ()
    if args.vocab_size is None and device.type != "cpu":
        raise ValueError(f"the kernels for {device} depend on the vocabulary; give --vocab-size")
    config = tokendraw.SamplerConfig(
        vocab_size=args.vocab_size or 64,
        max_requests=args.max_requests,
        dtypes=[getattr(torch, name) for name in args.dtype or DTYPES],
        features=features,
        order=args.order,
        logprobs_mode=args.logprobs_mode,
        watermark=tokendraw.Watermark(key=0) if "watermark" in features else None,  # any key does
    )
    backend = tokendraw.select_backend(device, config, backend=args.backend).name
    report = tokendraw.create_sampler(device, config, backend=backend).warmup()
    print(
        f"backend {backend} on {device}: {len(report.variants)} variants in {report.seconds:.1f} s"
    )
    for variant in report.variants:
        print(f"  {variant}")
    return 0
