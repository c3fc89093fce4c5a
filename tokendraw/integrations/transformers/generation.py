"""Wraps `generate`. transformers keeps its loop, and with it streamers, caches and stop rules."""

import inspect
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn, TypeVar

from torch import nn
from transformers import GenerationMixin, LogitsProcessorList, StoppingCriteriaList

from ..screening import KeptHead, deferring, prepare_layer, restore_layer
from . import whisper
from .call import OWN_LOOP, Call, find
from .drafts import DraftedDraw
from .generation_config import ADDED, added_settings, without_sampling
from .outputs import add_reports
from .padding import without_padding

Model = TypeVar("Model", bound=nn.Module)

_OUR_MODES = ("sample", "greedy_search", "assisted_generation")
_KEPT_HEAD = "_tokendraw_head"
_SAME_VOCABULARY = ("AssistedCandidateGenerator", "EarlyExitCandidateGenerator")


def enable(model: Model, *, backend: str | None = None, screen: bool = False) -> Model:
    """Make `model.generate` sample through tokendraw and take its settings; return the model.

    `seed` is one integer for all prompts, or one for each. `backend` is as in `create_sampler`.
    With `screen`, small batches are drawn from an int8 copy of the output layer, as by a `Head`.
    """
    if not isinstance(model, GenerationMixin):
        raise ValueError(
            f"{type(model).__name__} is not a transformers model that generates; "
            "enable the model itself, and not a wrapper around it"
        )
    if "generate" in vars(model) and not _is_enabled(model):
        raise ValueError("this model's generate has already been replaced by other code")
    if screen and not prepare_layer(model.get_output_embeddings()):
        raise ValueError(
            "screen=True needs an output layer that is a plain torch.nn.Linear, and this model's "
            "is quantised, wrapped or of another kind; leave screen out"
        )
    if screen:
        vars(model)[_KEPT_HEAD] = KeptHead(backend)
    else:
        _drop_head(model)
    vars(model)["generate"] = partial(_generate, model, backend)
    _add_hooks(model)
    return model


def disable(model: Model) -> Model:
    """Give the model its own `generate` back, and return it."""
    if _is_enabled(model):
        for name in ("generate", *_HOOKS):
            vars(model).pop(name, None)
        _drop_head(model)
    return model


def _drop_head(model: Any) -> None:
    if vars(model).pop(_KEPT_HEAD, None):
        restore_layer(model.get_output_embeddings())


def _is_enabled(model: nn.Module) -> bool:
    return getattr(vars(model).get("generate"), "func", None) is _generate


def _add_hooks(model: Any) -> None:
    hooks = {name: hook for name, hook in _HOOKS.items() if hasattr(type(model), name)}
    vars(model).update({name: partial(hook, model) for name, hook in hooks.items()})


def _generate(model: Any, backend: str | None, /, *args: Any, **keywords: Any) -> Any:
    generate = partial(type(model).generate, model, *args[:1])
    if "_get_candidate_generator" not in vars(model):  # it was pickled by an older release
        _add_hooks(model)
    names = list(inspect.signature(type(model).generate).parameters)[2:]  # after the inputs
    keywords = dict(zip(names, args[1:], strict=False), **keywords)
    theirs = {name: value for name, value in keywords.items() if name not in ADDED}
    given = keywords.get("generation_config")
    if getattr(given, "is_assistant", False):  # the target's call has set this one up
        return generate(**theirs)
    skipped = (
        "generation_config",
        *["temperature"] * whisper.is_whisper(model),
    )  # its own argument
    settings = {name: value for name, value in theirs.items() if name not in skipped}
    config = model._prepare_generation_config(given, **settings)[0]
    added = added_settings(keywords, config)
    samples = whisper.may_sample(keywords) if whisper.is_whisper(model) else config.do_sample
    if "seed" in added and not samples:
        warnings.warn("seed has no effect on greedy decoding; pass do_sample=True", stacklevel=2)

    call = Call(added, keywords, config, backend)
    if keywords.get("custom_generate") is not None:
        _refuse("custom_generate")
    if config.cache_implementation == "paged":
        _refuse_unless_stock("continuous batching (cache_implementation='paged')", samples, added)
        return generate(**theirs)
    if whisper.is_whisper(model):  # its mode changes from loop to loop
        if call.reports:
            _refuse("logprobs or masks for Whisper, which drops and joins several loops' tokens")
    elif not _is_ours(call, config):
        return generate(**theirs)

    processors, rules = (
        theirs.get(name) or () for name in ("logits_processor", "stopping_criteria")
    )
    theirs["logits_processor"] = LogitsProcessorList([*processors, call])
    theirs["stopping_criteria"] = StoppingCriteriaList([call.after_step, *rules])
    if call.reports and not config.return_dict_in_generate:
        theirs["return_dict_in_generate"] = True
    with deferring(None), call.scope:  # a stopping rule may call generate again
        output = generate(**theirs)
    draw = call.draw
    call.end_loop()
    if not call.reached and (samples or added.keys() - {"seed"}):
        raise ValueError(OWN_LOOP)
    if call.reports and draw is not None:
        add_reports(output, draw)
    return output


def _refuse(what: str) -> NoReturn:
    raise ValueError(
        f"tokendraw cannot do {what}; call tokendraw.integrations.transformers.disable(model) "
        "to use transformers' own"
    )


def _refuse_unless_stock(mode: str, samples: bool, added: dict[str, Any]) -> None:
    """A mode that we lack may run if it draws nothing, and none of our settings would be lost."""
    if samples:
        _refuse(f"{mode} with do_sample=True")
    if lost := sorted(added.keys() - {"seed"}):
        _refuse(f"{mode} with {', '.join(lost)}")


def _is_ours(call: Call, config: Any) -> bool:
    """Whether we draw this loop's tokens. If not, it is safe to run as it is."""
    mode = call.mode(config).replace("beam_sample", "beam_search")
    if mode == "assisted_generation" and getattr(config, "assistant_ensemble_weight", None):
        mode = "assistant_ensemble_weight"
    if mode not in _OUR_MODES:
        name = mode if mode.startswith("assistant") else mode.replace("_", " ")
        _refuse_unless_stock(name, config.do_sample, call.added)
    return mode in _OUR_MODES


def _build_processors(model: Any, /, generation_config: Any, **kwargs: Any) -> Any:
    """transformers' own processors, less the filters that the draw applies, and then the draw."""
    build = partial(type(model)._get_logits_processor, model)
    call = find(Call, kwargs.get("logits_processor"))
    if call is None:
        return build(generation_config, **kwargs)
    callers = LogitsProcessorList(one for one in kwargs["logits_processor"] if one is not call)
    kwargs["logits_processor"] = callers
    call.end_loop()
    if call.retries:
        call.rows, call.retries = call.retries, []
    if not _is_ours(call, generation_config):
        call.reached = True
        return build(generation_config, **kwargs)

    inputs = kwargs.get("model_kwargs") or {}
    prefix = "decoder_" if model.config.is_encoder_decoder else ""
    mask, embeds = inputs.get(f"{prefix}attention_mask"), inputs.get(f"{prefix}inputs_embeds")
    width = kwargs["input_ids_seq_length"]
    remainder = call.start(generation_config, kwargs.get("encoder_input_ids"), mask, embeds, width)
    processors = without_padding(build(remainder, **kwargs), callers, mask, width)
    if (head := vars(model).get(_KEPT_HEAD)) and not processors:  # which would need every logit
        call.screen(head, model.get_output_embeddings())
    # This loop's own copy of the config. The loop now takes the argmax, which is the drawn token.
    generation_config.do_sample = False
    first = [call.draw.note_place] if isinstance(call.draw, DraftedDraw) else []
    return LogitsProcessorList([*first, *processors, call.draw])


def _build_drafter(model: Any, /, *, logits_processor: Any, **kwargs: Any) -> Any:
    """Whatever proposes drafts gets the processors without the target's draw."""
    build = partial(type(model)._get_candidate_generator, model)
    if (draw := find(DraftedDraw, logits_processor)) is None:
        return build(logits_processor=logits_processor, **kwargs)
    # An assistant's loop is greedy too, and would warn of sampling settings.
    kwargs["generation_config"] = without_sampling(kwargs["generation_config"])
    drafter = build(logits_processor=LogitsProcessorList(logits_processor[1:-1]), **kwargs)
    if type(drafter).__name__ in _SAME_VOCABULARY:
        drafter.logits_processor = [*drafter.logits_processor, draw.draft]
    drafter.get_candidates = partial(draw.propose, drafter.get_candidates)
    return drafter


def _guard_batching(name: str, model: Any, /, *args: Any, **keywords: Any) -> Any:
    """Continuous batching has a sampler of its own."""
    method = getattr(type(model), name)
    given = inspect.signature(method).bind(model, *args, **keywords).arguments
    config = given.get("generation_config") or model.generation_config
    added = added_settings(keywords, config)
    if "seed" in added:
        _refuse("continuous batching with a seed")
    _refuse_unless_stock(
        "continuous batching", keywords.get("do_sample") or config.do_sample, added
    )
    return method(model, *args, **keywords)


_HOOKS: dict[str, Callable[..., Any]] = {
    "_get_logits_processor": _build_processors,
    "_get_candidate_generator": _build_drafter,
    "generate_batch": partial(_guard_batching, "generate_batch"),
    "init_continuous_batching": partial(_guard_batching, "init_continuous_batching"),
    "generate_with_fallback": whisper.generate_with_fallback,
    "_need_fallback": whisper.need_fallback,
}
