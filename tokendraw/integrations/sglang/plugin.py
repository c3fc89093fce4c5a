"""The entry point. SGLang calls it in every process, whichever backend was asked for.

SGLang logs what `register` raises, and goes on. So each refusal comes later: as the arguments are
resolved, and again as a scheduler builds its sampler, since a launcher may resolve them before it
loads any plugin.
"""

import os
import warnings
from collections.abc import Callable
from functools import cache
from typing import Any

from ..importing import after_import
from ..loading import ask, why_not_loaded
from ..seams import DriftError, installed_source
from .seams import find_drift

NAME = "tokendraw"
_WAY_OUT = f"leave out --sampling-backend {NAME}"
_QUESTION = f"""
from {__package__} import register
register()
import sglang.srt.model_executor.model_runner, {__package__}.sampler
answer = None
"""


@cache
def register() -> None:
    """Offer the sampling backend `tokendraw`. A server that does not ask for it is unchanged."""
    from sglang.srt.arg_groups.choices import SAMPLING_BACKEND_CHOICES

    SAMPLING_BACKEND_CHOICES.add(NAME)
    after_import("sglang.srt.model_executor.model_runner", _patch_runner)

    from sglang.srt.arg_groups.resolution_hooks import register_resolution_hook

    register_resolution_hook("handle_deterministic_inference")(_keep_choice)


def why_inactive() -> str | None:
    """Why `--sampling-backend tokendraw` would not work in this environment, or None if it would.

    If nothing else stands in the way, it loads the plugin into SGLang, in another process.
    """
    if installed_source("sglang") is None:
        return "SGLang is not installed; run: pip install 'tokendraw[sglang]'"
    listed = os.environ.get("SGLANG_PLUGINS")
    allowed = [name.strip() for name in listed.split(",")] if listed else None
    if reason := why_not_loaded("SGLang", "sglang.srt.plugins", "SGLANG_PLUGINS", allowed):
        return reason
    if reason := _why_unfit():
        return reason
    _, error = ask(_QUESTION)
    return error and f"SGLang fails to start: {error}"


def _why_unfit() -> str | None:
    if not (causes := find_drift()):
        return None
    return (
        f"tokendraw does not fit this SGLang: {'; '.join(causes)}. "
        f"Install a version that it was tested with, or {_WAY_OUT}"
    )


def _check(server_args: Any) -> None:
    if reason := _why_unfit():
        raise DriftError(reason)
    for option in ("enable_watermark", "dllm_algorithm"):
        if getattr(server_args, option):
            flag = "--" + option.replace("_", "-")
            raise ValueError(f"under {flag}, SGLang draws tokens without its sampler; {_WAY_OUT}")


def _keep_choice(server_args: Any, previous: Callable[[Any], None]) -> None:
    """Follows the last of the steps that force "pytorch": for a CPU, a Gaudi and determinism.

    SGLang notes its decisions beside the arguments, which stay as the user gave them.
    """
    previous(server_args)
    if server_args.sampling_backend == NAME:
        _check(server_args)
        from sglang.srt.arg_groups.overrides import declare_resolution

        declare_resolution(server_args, NAME, sampling_backend=NAME)


def _patch_runner(module: Any) -> None:
    """An error here would stop other backends' servers too, so all the work is put off."""
    if (stock := getattr(module, "create_sampler", None)) is None:
        return

    def create_sampler(*args: Any, **kwargs: Any) -> Any:
        from sglang.srt.runtime_context import get_server_args

        if (server_args := get_server_args()).sampling_backend != NAME:
            return stock(*args, **kwargs)
        _check(server_args)
        _register_sampler()
        return stock(NAME)

    module.create_sampler = create_sampler


@cache
def _register_sampler() -> None:
    from sglang.srt.layers.sampler import register_sampler_backend
    from sglang.srt.runtime_context import get_spec

    from .sampler import create

    register_sampler_backend(NAME, create)
    if get_spec().speculative_algorithm is not None:
        warnings.warn(  # and not a log line, which `sglang.Engine` hides by default
            "with speculative decoding, SGLang's own verifier draws every token after a request's "
            "first, so seeds will not hold: a seeded request does not get tokendraw's tokens",
            stacklevel=1,
        )
