"""The options that describe a watermark. No option takes the key, which others could see there."""

import argparse
import os
import re

from .. import Watermark
from .text_files import read_text

KEY_VARIABLE = "TOKENDRAW_WATERMARK_KEY"
OPTIONS = ("key_file", "context_width", "alpha")


def add_watermark_options(group: argparse._ArgumentGroup) -> None:
    add = group.add_argument
    add("--key-file", metavar="FILE", help=f"holds the key (default: ${KEY_VARIABLE})")
    add("--context-width", type=int, metavar="N", help="tokens that the mark hashes (default: 4)")
    add("--alpha", type=float, metavar="A", help="use two keys, the second at this share")


def read_watermark(args: argparse.Namespace) -> Watermark:
    """Raises `ValueError`. It names neither the key nor the file, which may be a mistyped key."""
    if args.key_file is not None:
        source, text = "the key file", read_text(args.key_file, "the key file").strip()
    elif text := os.environ.get(KEY_VARIABLE, "").strip():
        source = KEY_VARIABLE
    else:
        raise ValueError(f"there is no watermark key; set {KEY_VARIABLE}, or give --key-file")
    if not re.fullmatch(r"[0-9]{1,64}|0x[0-9a-f]{1,64}", text := text.lower()):
        raise ValueError(f"{source} must hold one integer, in decimal or as 0x and hex digits")
    width = {} if args.context_width is None else {"context_width": args.context_width}
    return Watermark(key=int(text, 16 if "x" in text else 10), alpha=args.alpha, **width)
