"""A transformers model and its tokenizer, reduced to what the generation loop needs."""

import inspect
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from torch import Tensor

import tokendraw

from ..integrations.screening import KeptHead, deferring, prepare_layer
from .options import first_sentence
from .output import has_reader

_CACHE_NAMES = ("cache", "past_key_values")  # transformers renamed it during version 5


@contextmanager
def _loading(what: str) -> Iterator[None]:
    transformers.logging.set_verbosity_error()
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    if not has_reader():
        transformers.logging.disable_progress_bar()
    try:
        yield
    except Exception as error:  # the hub, the file formats and the device each have their own
        raise ValueError(f"cannot load {what}: {first_sentence(error)}") from error


def load_tokenizer(name: str) -> Any:
    with _loading(f"the tokenizer of {name!r}"):
        return transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)


class Model:
    """Holds the key-value cache of one batch, whose prompts are padded on the left."""

    def __init__(self, name: str, device: torch.device, dtype: str | None) -> None:
        dtype = dtype or ("float32" if device.type == "cpu" else "auto")
        with _loading(f"model {name!r}"):
            self._network = transformers.AutoModelForCausalLM.from_pretrained(
                name, dtype=dtype, trust_remote_code=False
            ).to(device)
        self._tokenizer = load_tokenizer(name)
        accepted = inspect.signature(self._network.forward).parameters
        self._cache_name = next((key for key in _CACHE_NAMES if key in accepted), "")
        if not self._cache_name:
            raise ValueError(f"model {name!r} has no key-value cache, which this command needs")
        self._options = {"logits_to_keep": 1} if "logits_to_keep" in accepted else {}
        self._cache: Any = None
        self._deferred: Any = None
        self._head = KeptHead()
        self._mask = torch.empty(0, device=device)

        config = self._network.config.get_text_config()
        self.device, self.dtype = device, self._network.dtype
        self.vocab_size = min(config.vocab_size, len(self._tokenizer))  # the rest is padding
        self._context = getattr(config, "max_position_embeddings", None)
        ends = self._network.generation_config.eos_token_id
        ends = [*ends] if isinstance(ends, list) else [ends]
        self.stop_ids = {*ends, self._tokenizer.eos_token_id} - {None}

    def encode(self, prompt: str, *, raw: bool) -> list[int]:
        """The ids of a prompt, as a user's turn if the model has a chat template."""
        try:
            prompt.encode()
        except UnicodeEncodeError:
            raise ValueError(f"the prompt {prompt!a} is not valid UTF-8") from None
        chat = bool(self._tokenizer.chat_template) and not raw
        if chat:
            prompt = self._tokenizer.apply_chat_template(
                [{"role": "user", "content": prompt}], tokenize=False, add_generation_prompt=True
            )
        ids: list[int] = self._tokenizer.encode(prompt, add_special_tokens=not chat)
        if not ids:
            raise ValueError(f"the prompt {prompt!r} has no tokens; give some text")
        return ids

    def text(self, ids: list[int]) -> str:
        return self._tokenizer.decode(
            ids, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )

    def fit(self, prompt_length: int, max_tokens: int) -> int:
        """How many of `max_tokens` the context has room for. Raises `ValueError` if none."""
        room = self._context - prompt_length if self._context else max_tokens
        if room <= 0:
            raise ValueError(
                f"a prompt of {prompt_length} tokens leaves no room in the model's context "
                f"of {self._context}; shorten it"
            )
        if room < max_tokens:
            warnings.warn(f"the model's context has room for only {room} tokens", stacklevel=2)
        return min(room, max_tokens)

    def screen(self, sampler: tokendraw.Sampler, backend: str) -> bool:
        """From now on, leave the logits to a head. False if none would screen this batch."""
        if prepare_layer(layer := self._network.get_output_embeddings()):
            self._deferred, self._head = layer, KeptHead(backend)
            logits = self.prefill([[0]] * sampler.config.max_requests)
            if head := self._head.find(logits, sampler.config):
                head.warmup()
                return True
        self._deferred, self._head = None, KeptHead()
        return False

    def sample(
        self, sampler: tokendraw.Sampler, logits: Tensor, batch: tokendraw.Batch
    ) -> tokendraw.SampleResult:
        """`sampler.sample`, for logits that may have been left to a head."""
        return self._head.sample(sampler, logits, batch)

    def prefill(self, prompts: list[list[int]]) -> Tensor:
        """Start a batch, and return the logits of each prompt's next token."""
        width = max(map(len, prompts))
        ids = torch.tensor([[-1] * (width - len(p)) + p for p in prompts], device=self.device)
        self._cache, self._mask = None, (ids >= 0).long()
        return self._forward(ids.clamp(min=0))

    def decode(self, tokens: Tensor) -> Tensor:
        """Append one token to each row, and return the logits of the next."""
        self._mask = torch.nn.functional.pad(self._mask, (0, 1), value=1)
        return self._forward(tokens[:, None])

    @torch.no_grad()
    def _forward(self, ids: Tensor) -> Tensor:
        positions = (self._mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        with deferring(self._deferred):
            output = self._network(
                input_ids=ids,
                attention_mask=self._mask,
                position_ids=positions,
                use_cache=True,
                **{self._cache_name: self._cache},
                **self._options,
            )
        self._cache = getattr(output, self._cache_name)
        return output.logits[:, -1]
