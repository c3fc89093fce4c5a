"""Wraps `generate`. transformers keeps its loop, and with it streamers, caches and stop rules."""

import inspect
import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np
from torch import Tensor, nn
from transformers import GenerationMixin, LogitsProcessorList, StoppingCriteriaList

from .draw import Draw
from .padding import prompt_lengths, without_padding
from .settings import split_settings

Model = TypeVar("Model", bound=nn.Module)
Seeds = int | Sequence[int | None] | np.ndarray | Tensor | None


def enable(model: Model, *, backend: str | None = None) -> Model:
    """Make `model.generate` sample through tokendraw and accept `seed`, and return the model.

    `seed` is one integer for all prompts, or one for each. `backend` is as in `create_sampler`.
    """
    if not isinstance(model, GenerationMixin):
        raise ValueError(
            f"{type(model).__name__} is not a transformers model that generates; "
            "enable the model itself, and not a wrapper around it"
        )
    if "generate" in vars(model) and not _is_enabled(model):
        raise ValueError("this model's generate has already been replaced by other code")
    vars(model)["generate"] = partial(_generate, model, backend)
    vars(model)["_get_logits_processor"] = partial(_build_processors, model)
    return model


def disable(model: Model) -> Model:
    """Give the model its own `generate` back, and return it."""
    if _is_enabled(model):
        del vars(model)["generate"], vars(model)["_get_logits_processor"]
    return model


def _is_enabled(model: nn.Module) -> bool:
    return getattr(vars(model).get("generate"), "func", None) is _generate


def _generate(model: Any, backend: str | None, /, *args: Any, seed: Seeds = None, **kw: Any) -> Any:
    generate = type(model).generate
    names = list(inspect.signature(generate).parameters)[2:]  # after self and the inputs
    kw = dict(zip(names, args[1:], strict=False), **kw)
    config = model._prepare_generation_config(kw.get("generation_config"), **_settings(kw))[0]
    _refuse_other_modes(config, kw)
    if seed is not None and not config.do_sample:
        warnings.warn("seed has no effect on greedy decoding; pass do_sample=True", stacklevel=2)

    # The call's state travels in its arguments, so that threads can share one model.
    draw = Draw(seed.tolist() if isinstance(seed, Tensor | np.ndarray) else seed, backend)
    kw["logits_processor"] = LogitsProcessorList([*(kw.get("logits_processor") or ()), draw])
    if config.output_scores and config.return_dict_in_generate:
        rules = kw.get("stopping_criteria") or ()
        kw["stopping_criteria"] = StoppingCriteriaList([draw.restore_scores, *rules])
    return generate(model, *args[:1], **kw)


def _settings(kwargs: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in kwargs.items() if name != "generation_config"}


def _refuse_other_modes(config: Any, kwargs: dict[str, Any]) -> None:
    mode = config.get_generation_mode(kwargs.get("assistant_model")).value
    if kwargs.get("custom_generate") is not None:
        mode = "custom_generate"
    elif config.cache_implementation == "paged":
        mode = "continuous batching (cache_implementation='paged')"
    elif mode in ("sample", "greedy_search"):
        return
    else:
        mode = mode.replace("beam_sample", "beam_search").replace("_", " ")
    raise ValueError(
        f"tokendraw cannot do {mode}; call tokendraw.integrations.transformers.disable(model) "
        "to use transformers' own"
    )


def _build_processors(model: Any, /, generation_config: Any, **kwargs: Any) -> Any:
    """transformers' own processors, less the filters that the draw applies, and then the draw."""
    build = partial(type(model)._get_logits_processor, model)
    given = kwargs.get("logits_processor") or ()
    draw = next((processor for processor in given if isinstance(processor, Draw)), None)
    if draw is None:
        return build(generation_config, **kwargs)
    callers = LogitsProcessorList(processor for processor in given if processor is not draw)
    params, remainder = split_settings(generation_config)
    processors = build(remainder, **kwargs | {"logits_processor": callers})

    inputs = kwargs.get("model_kwargs") or {}
    prefix = "decoder_" if model.config.is_encoder_decoder else ""
    mask, embeds = inputs.get(f"{prefix}attention_mask"), inputs.get(f"{prefix}inputs_embeds")
    width = kwargs["input_ids_seq_length"]
    draw.start(params, prompt_lengths(mask, embeds, width, generation_config), generation_config)
    # This call's own copy of the config. The loop now takes the argmax, which is the drawn token.
    generation_config.do_sample = False
    return LogitsProcessorList([*without_padding(processors, callers, mask, width), draw])
