"""The other samplers that `cpu.py` times. Each call returns its tokens and the seconds it took."""

import ctypes
import time
from collections.abc import Callable
from pathlib import Path

import numba
import numpy as np
import torch
from torch import Tensor

from tokendraw import SamplingParams

Contender = Callable[[Tensor], tuple[Tensor, float]]


def timed(function: Callable[[Tensor], Tensor]) -> Contender:
    def run(logits: Tensor) -> tuple[Tensor, float]:
        start = time.perf_counter()
        result = function(logits)
        return result, time.perf_counter() - start

    return run


def transformers_sampler(params: SamplingParams) -> Contender:
    """The steps of `generate`: a float32 copy, the warpers, a softmax and a multinomial."""
    import transformers

    if params.temperature == 0:
        return timed(lambda logits: logits.float().argmax(1))
    warpers = transformers.LogitsProcessorList(
        [transformers.TemperatureLogitsWarper(params.temperature)]
    )
    if params.top_k:
        warpers.append(transformers.TopKLogitsWarper(params.top_k))
    if params.top_p < 1:
        warpers.append(transformers.TopPLogitsWarper(params.top_p))
    if params.min_p:
        warpers.append(transformers.MinPLogitsWarper(params.min_p))
    no_ids = torch.zeros(1, 0, dtype=torch.int64)
    return timed(lambda logits: warpers(no_ids, logits.float()).softmax(1).multinomial(1)[:, 0])


class _ChainParams(ctypes.Structure):
    _fields_ = (("no_perf", ctypes.c_bool),)


class _Candidates(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("size", ctypes.c_size_t),
        ("selected", ctypes.c_int64),
        ("sorted", ctypes.c_bool),
    )


_CANDIDATE = np.dtype([("id", np.int32), ("logit", np.float32), ("p", np.float32)])
_HANDLE = ctypes.c_void_p
_PROTOTYPES = {
    "chain_init": (_HANDLE, _ChainParams),
    "chain_add": (None, _HANDLE, _HANDLE),
    "apply": (None, _HANDLE, ctypes.POINTER(_Candidates)),
    "init_greedy": (_HANDLE,),
    "init_top_k": (_HANDLE, ctypes.c_int32),
    "init_temp": (_HANDLE, ctypes.c_float),
    "init_top_p": (_HANDLE, ctypes.c_float, ctypes.c_size_t),
    "init_min_p": (_HANDLE, ctypes.c_float, ctypes.c_size_t),
    "init_dist": (_HANDLE, ctypes.c_uint32),
}


@numba.njit
def _fill(candidates: np.ndarray, logits: np.ndarray) -> None:
    for token in range(len(logits)):
        candidate = candidates[token]
        candidate.id, candidate.logit, candidate.p = token, logits[token], 0


class LlamaCpp:
    """llama.cpp's sampler chain, called in its shared library."""

    def __init__(self, library: Path) -> None:
        shared = ctypes.CDLL(str(library))
        self._api = {
            name: ctypes.CFUNCTYPE(*prototype)((f"llama_sampler_{name}", shared))
            for name, prototype in _PROTOTYPES.items()
        }

    def sampler(self, params: SamplingParams, *, from_logits: bool) -> Contender:
        """`from_logits` also times filling the chain's candidates from a float32 row in the cache.

        llama.cpp does that for each token, but only behind a call that needs a loaded model.
        """
        chain, apply = self._chain(params), self._api["apply"]

        def run(logits: Tensor) -> tuple[Tensor, float]:
            array, tokens, seconds = np.empty(logits.shape[1], _CANDIDATE), [], 0.0
            for row in logits:
                values = row.float().numpy()
                candidates = _Candidates(array.ctypes.data, len(array), -1, False)
                start = time.perf_counter()
                _fill(array, values)
                start = start if from_logits else time.perf_counter()
                apply(chain, candidates)
                seconds += time.perf_counter() - start
                tokens.append(int(array["id"][candidates.selected]))
            return torch.tensor(tokens), seconds

        return run

    def _chain(self, params: SamplingParams) -> int:
        """Top-k goes ahead of the temperature, which is quicker and keeps the same tokens."""
        links: list[tuple] = [("greedy",)]
        if params.temperature:
            links = [("top_k", params.top_k)] if params.top_k else []
            links.append(("temp", params.temperature))
            links += [("top_p", params.top_p, 1)] if params.top_p < 1 else []
            links += [("min_p", params.min_p, 1)] if params.min_p else []
            links.append(("dist", 0))
        chain = self._api["chain_init"](_ChainParams(no_perf=True))
        for name, *arguments in links:
            self._api["chain_add"](chain, self._api[f"init_{name}"](*arguments))
        return chain
