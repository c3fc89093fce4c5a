"""Copies each row and its request through the host to JAX's default device, and the result back."""

import math
import time
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from tokendraw import Batch, SamplerConfig, SampleResult, Status, WarmupReport
from tokendraw.interface.call import check_call
from tokendraw.interface.row_requests import RowRequests
from tokendraw.jax import sample

# XLA compiles for each shape, so rows go in chunks of these sizes, and columns are rounded up.
_CHUNK_ROWS = (1, 32)
_COLUMN_STEP = 256

_CORE = ("temperature", "top_k", "top_p", "min_p", "step", "sample_index", "seed_low", "seed_high")
_PENALTIES = ("repetition_penalty", "frequency_penalty", "presence_penalty")


class JaxSampler:
    def __init__(self, device: torch.device, config: SamplerConfig) -> None:
        self.device, self.config = device, config
        self._columns = config.vocab_size + -config.vocab_size % _COLUMN_STEP

    def warmup(self) -> WarmupReport:
        start, slots = time.perf_counter(), torch.tensor([-1], device=self.device)
        padding = Batch(slots=slots, steps=slots, seed=slots)
        logits = torch.zeros(1, self.config.vocab_size, device=self.device)
        arrays = self._arrays(logits, padding, RowRequests(padding, self.config))
        sizes = [size for size in _CHUNK_ROWS if size <= _chunk_size(self.config.max_rows)]
        for size in sizes:
            self._draw(arrays, np.zeros(size, int))
        variants = tuple(f"{size} x {self._columns}" for size in sizes)
        return WarmupReport(variants=variants, seconds=time.perf_counter() - start)

    @torch.compiler.disable
    @torch.no_grad()
    def sample(
        self, logits: Tensor, batch: Batch, *, out: SampleResult | None = None
    ) -> SampleResult:
        out = check_call(self, logits, batch, out)
        requests, rows = RowRequests(batch, self.config), len(logits)
        arrays, start = self._arrays(logits, batch, requests), 0
        while start < rows:
            stop = start + _chunk_size(rows - start)
            result = self._draw(arrays, np.arange(start, stop).clip(max=rows - 1))
            _copy(result, out, ("tokens", "status"), slice(start, stop))
            if out.logprobs is not None:
                names = ("chosen", "rank", "top_ids", "top", "named")
                _copy(result.logprobs, out.logprobs, names, slice(start, stop))
            start = stop
        padding, invalid = requests.settings.padding[:, 0], requests.settings.invalid[:, 0]
        out.tokens.masked_fill_(padding | invalid, 0)
        out.status.masked_fill_(padding, Status.OK).masked_fill_(invalid, Status.INVALID)
        return out

    def _arrays(self, logits: Tensor, batch: Batch, requests: RowRequests) -> dict[str, np.ndarray]:
        """The arguments that go by row. A config has one set of them, whatever its batch holds."""
        features, vocab_size = self.config.features, self.config.vocab_size
        spare = (0, self._columns - vocab_size)
        tensors = {name: getattr(requests.settings, name)[:, 0] for name in _CORE}
        tensors["logits"] = pad(logits[:, :vocab_size].float(), spare, value=-math.inf)
        if "penalties" in features:
            tensors |= {name: requests.read(name)[:, 0] for name in _PENALTIES}
            tensors |= _counts(requests, self._columns)
        if "bias" in features:
            tensors["logit_bias"] = pad(requests.read("logit_bias"), spare)
        if "grammar" in features:
            mask = batch.grammar_mask
            if mask is None:
                mask = torch.full((len(logits), self._columns // 32), -1, dtype=torch.int32)
            tensors["grammar_mask"] = pad(mask, (0, self._columns // 32 - mask.shape[1]))
        if "logprobs" in features:
            tensors["logprobs"] = requests.read("logprobs")[:, 0]
            tensors["logprob_token_ids"] = requests.read("logprob_token_ids")
        return {name: tensor.numpy(force=True) for name, tensor in tensors.items()}

    def _draw(self, arrays: dict[str, np.ndarray], rows: np.ndarray) -> Any:
        chunk: dict[str, Any] = {name: array[rows] for name, array in arrays.items()}
        chunk["seed"] = chunk.pop("seed_low"), chunk.pop("seed_high")
        if "logprobs" in chunk:
            chunk["logprobs_mode"] = self.config.logprobs_mode
            chunk["max_logprobs"] = self.config.max_logprobs
        return sample(**chunk)


def _chunk_size(rows: int) -> int:
    """The largest that these rows fill by a quarter."""
    return max(size for size in _CHUNK_ROWS if size <= 4 * rows)


def _counts(requests: RowRequests, columns: int) -> dict[str, Tensor]:
    history, window = requests.history().long(), requests.read("penalty_window")
    position = torch.arange(history.shape[1], device=history.device)
    counted = (history >= 0) & ((window == 0) | (position >= requests.settings.step - window))
    in_prompt = position < requests.prompt_length()

    def count(chosen: Tensor) -> Tensor:
        zeros = history.new_zeros((len(history), columns), dtype=torch.int32)
        return zeros.scatter_add_(1, history.clamp(min=0), (counted & chosen).int())

    return {"prompt_counts": count(in_prompt), "output_counts": count(~in_prompt)}


def _copy(source: Any, target: Any, names: tuple[str, ...], rows: slice) -> None:
    for name in names:
        part = getattr(target, name)[rows]
        part.copy_(torch.from_numpy(np.array(getattr(source, name))[: len(part)]))
