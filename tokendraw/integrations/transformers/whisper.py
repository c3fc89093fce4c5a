"""Follows Whisper's batch as it shrinks, so that each clip keeps its seed.

Whisper runs a loop for each 30 seconds, with the clips that are not over yet. It then runs another
for each higher temperature, with those whose text was poor.
"""

from typing import Any

from .call import Call, find


def is_whisper(model: Any) -> bool:
    return hasattr(type(model), "generate_with_fallback")


def may_sample(keywords: dict[str, Any]) -> bool:
    """Whisper goes by its temperatures, and not by `do_sample`."""
    temperature = keywords.get("temperature")
    return any(temperature if isinstance(temperature, list | tuple) else [temperature])


def generate_with_fallback(model: Any, /, **kwargs: Any) -> Any:
    if call := find(Call, kwargs["logits_processor"]):
        call.prompts, call.rows = kwargs["batch_size"], list(kwargs["batch_idx_map"])
        call.retries = []
    return type(model).generate_with_fallback(model, **kwargs)


def need_fallback(
    model: Any, sequence: Any, outputs: Any, index: int, processors: Any, *args: Any, **kwargs: Any
) -> Any:
    verdict = type(model)._need_fallback(
        model, sequence, outputs, index, processors, *args, **kwargs
    )
    if verdict[0] and (call := find(Call, processors)):
        call.retries.append(call.rows[index])
    return verdict
