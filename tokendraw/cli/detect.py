"""Test a text, or its token ids, for a watermark."""

import argparse
import json
import re
import unicodedata
import warnings
from dataclasses import asdict

import tokendraw

from ..interface.checks import check_real
from .extras import require_extra
from .generate import DEFAULT_MODEL
from .text_files import read_text
from .watermark_options import add_watermark_options, read_watermark

_FEWEST_TOKENS = 25  # in fewer, a mark is often too weak to show


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", metavar="FILE", help="the generated part alone, without its prompt; - is stdin")
    add("--threshold", type=float, default=0.01, metavar="P", help="default: %(default)s")
    add("--encoding", help="default: UTF-8, UTF-16 or UTF-32, whichever it is")
    add("--json", action="store_true", help="print one JSON object")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--ids", action="store_true", help="FILE has token ids, between white space or commas")
    add("--model", help=f"whose tokenizer to use: a name or a folder (default: {DEFAULT_MODEL})")
    add_watermark_options(parser.add_argument_group("watermark"))


def run(args: argparse.Namespace) -> int:
    watermark = read_watermark(args)
    check_real("--threshold", args.threshold, 0, 1)
    label = "the input" if args.file == "-" else args.file
    text = read_text(args.file, label, args.encoding)
    ids = _parse_ids(text, label) if args.ids else _tokenize(text, args.model or DEFAULT_MODEL)
    if not ids:
        raise ValueError(f"{label} is too short to test: it has no tokens")
    found = tokendraw.detect(ids, watermark, threshold=args.threshold)
    unsure = found.num_scored_tokens < _FEWEST_TOKENS and not found.is_watermarked
    if unsure:
        warnings.warn(
            f"{label} is too short to rule out a watermark: it has {found.num_scored_tokens} of "
            f"the {_FEWEST_TOKENS} or more tokens in distinct contexts that this takes",
            stacklevel=1,
        )
    if args.json:
        print(json.dumps(asdict(found)))
    else:
        verdict = "watermarked" if found.is_watermarked else "no watermark found"
        print(
            f"{'too short to tell' if unsure else verdict}: p_value {found.p_value:.3g}, "
            f"score {found.score:.1f}, scored tokens {found.num_scored_tokens}"
        )
    return 0


def _parse_ids(text: str, label: str) -> list[int]:
    """The brackets of a printed list are allowed around them."""
    text = re.sub(r"\A(\s*)\[(.*)\]\s*\Z", r"\1\2", text, flags=re.S)
    ids = []
    for number, line in enumerate(text.split("\n"), 1):
        for word in re.sub("[,;]", " ", line).split():
            # Spreadsheets and data frames add quotes, or a ".0".
            if not (found := re.fullmatch(r"""(["']?)(-1|[0-9]{1,9})(\.0)?\1""", word)):
                raise ValueError(
                    f"{label}, line {number}: {word[:12]!r} is not a token id; give whole numbers "
                    "between white space or commas, or leave out --ids for text"
                )
            ids.append(int(found[2]))
    return [token for token in ids if token >= 0]


def _tokenize(text: str, model: str) -> list[int]:
    # Models seldom write these forms, and copying that adds them would hide the mark.
    text = unicodedata.normalize("NFC", text).replace("\N{NO-BREAK SPACE}", " ").rstrip()
    if not text:
        return []
    if re.fullmatch(r"[\d\s,\[\]]+", text):
        warnings.warn("the text has only numbers; if they are token ids, give --ids", stacklevel=1)
    require_extra("generate", "transformers")
    from .model import load_tokenizer

    return load_tokenizer(model).encode(text, add_special_tokens=False)
