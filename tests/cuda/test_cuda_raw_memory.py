"""The kernels are given bare addresses, which say less than the tensors that they come from."""

import copy

import pytest
import torch

import tokendraw

pytest.importorskip("triton")

BACKEND, DEVICE = ("cuda", "cuda") if torch.cuda.is_available() else ("cuda-emulated", "cpu")


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_a_copy_of_a_sampler_has_scratch_memory_of_its_own(duplicate):
    config = tokendraw.SamplerConfig(vocab_size=63)
    sampler = tokendraw.create_sampler(DEVICE, config, backend=BACKEND)
    first, second = (s._workspace.scratch[0] for s in (sampler, duplicate(sampler)))
    if isinstance(first, torch.Tensor):  # as the interpreter takes them
        first, second = first.data_ptr(), second.data_ptr()
    assert first != second


def test_a_lazily_negated_view_is_read_by_its_values():
    stored = torch.arange(63.0, device=DEVICE)[None]
    logits = torch.complex(stored, stored).conj().imag
    assert logits.is_neg()
    assert tokendraw.sample(logits, temperature=0, backend=BACKEND).tokens.tolist() == [0]
