"""Masks as trainers hold them, and a rollout's logprobs."""

import base64
import io
import pickle
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import tokendraw
from tokendraw import MaskLists

REQUESTS = [[[4], [0, 8, 10]], [], [[2, 1], None, [3]], [[7, 9]]]
LISTED = [[[4], [0, 8, 10]], [], [[1, 2]]]


def nested(lists):
    tokens = iter(lists.tolist())
    return [[next(tokens) for _ in range(count)] for count in lists.tokens_per_request]


@pytest.mark.parametrize(
    ("index", "due"),
    [
        (slice(1, 4), [[[0, 8, 10]], [[2, 1], None]]),
        (slice(None, None, -5), [[[7, 9]], [[4]]]),
        ([3, 2, -6], [[None, [2, 1]], [[4]]]),
        (torch.arange(6) % 4 == 0, [[[4]], [[3]]]),
        ([], []),
    ],
)
def test_lists_are_indexed_by_token(index, due):
    assert nested(MaskLists.from_lists(REQUESTS)[index]) == due


def test_one_index_gives_one_tokens_ids():
    lists = MaskLists.from_lists(REQUESTS)
    assert (lists[torch.tensor(1)].tolist(), lists[np.int64(3)]) == ([0, 8, 10], None)
    for select in (lists.__getitem__, lists.requests):
        with pytest.raises(IndexError):
            select([6])


@pytest.mark.parametrize("index", [2, slice(1, 3), [3, 1, 3], torch.tensor([2, 0]), []])
def test_lists_are_indexed_by_request(index):
    due = [REQUESTS[at] for at in torch.arange(4)[index].view(-1)]
    assert nested(MaskLists.from_lists(REQUESTS).requests(index)) == due


def test_parts_are_put_together_by_request_and_by_step():
    lists = MaskLists.from_lists(REQUESTS)
    assert nested(MaskLists.cat([lists, lists.requests(2)])) == [*REQUESTS, REQUESTS[2]]
    assert nested(MaskLists.join([lists, lists])) == [request * 2 for request in REQUESTS]


def test_padded_ids_and_dense_flags_hold_the_same():
    lists = MaskLists.from_lists(LISTED)
    padded, blank = lists.pad(), [-1] * 3
    assert padded.tolist() == [[[4, -1, -1], [0, 8, 10]], [blank, blank], [[1, 2, -1], blank]]
    assert lists.pad(5, 4).shape == (3, 5, 4)
    dense = torch.zeros(3, 2, 12, dtype=torch.bool).scatter(2, padded % 12, True)[..., :11]
    for rebuilt in (MaskLists.from_padded(lists.pad(5, 4)), MaskLists.from_dense(dense)):
        assert nested(rebuilt) == LISTED
    assert nested(MaskLists.from_dense(torch.tensor([[1, 1], [0, 1]]) > 0)) == [[None, [1]]]
    for empty in (MaskLists.from_dense(dense[:0]), MaskLists.from_padded(padded[:0])):
        assert empty.pad().shape == (0, 0, 0)


def test_what_engines_return_is_read():
    """The forms of vLLM 0.35 and SGLang 1.0.1."""
    due, key = [[4], [10, 0, 8]], "output_token_sampling_mask"
    completion = SimpleNamespace(token_ids=[4, 8], sampling_mask=SimpleNamespace(token_ids=due))
    flat = {f"{key}_flat": [4, 10, 0, 8], f"{key}_row_lengths": [1, 3]}
    coded = {f"{name}_b64": base64.b64encode(np.int32(v)).decode() for name, v in flat.items()}
    coded |= {f"{name}_b64_dtype": "int32" for name in flat}
    returned = [
        SimpleNamespace(outputs=[completion, completion]),
        completion,
        completion.sampling_mask,
        {"choices": [{"sampling_mask": due}]},
        *({"text": "", "meta_info": info} for info in ({key: due}, flat, coded)),
        list(map(torch.tensor, due)),
    ]
    assert nested(MaskLists.from_lists(returned)) == [due] * 9
    assert nested(MaskLists.from_lists(returned[0])) == [due] * 2
    assert nested(MaskLists.from_lists(returned[4])) == [due]


def test_a_device_stays_with_a_selection_and_is_not_stored(tmp_path):
    lists = MaskLists.from_lists(REQUESTS).to("meta")
    parts = lists[1:], lists.requests(0), MaskLists.cat([lists]), lists.requests(0).pad()
    assert {part.device.type for part in parts} == {"meta"}
    lists.save(path := tmp_path / "masks.bin")
    lists.save(stream := io.BytesIO())
    stream.seek(0)
    for back in (MaskLists.load(path), MaskLists.load(stream), pickle.loads(pickle.dumps(lists))):
        assert (nested(back), back.device.type) == (REQUESTS, "cpu")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: MaskLists.from_lists([[1, 2]]), "request 0 .* a list of ids for each token"),
        (lambda: MaskLists.from_lists([[[1]], [[0.5]]]), "request 1 .* a list of ids"),
        (lambda: MaskLists.from_lists([[[-1]]]), "from 0 up"),
        (lambda: MaskLists.from_lists([[[2**32]]]), "no token's id"),
        (lambda: MaskLists.from_lists([{"meta_info": {}}]), "return_sampling_mask=True"),
        (lambda: MaskLists.from_lists([SimpleNamespace(sampling_mask=None)]), "has no masks"),
        (lambda: MaskLists.from_padded(torch.zeros(2, 2)), "give integers"),
        (lambda: MaskLists.from_dense(torch.zeros(2, 2).long()), "give bool"),
        (lambda: MaskLists.from_lists(LISTED).pad(width=2), "width=2"),
        (lambda: MaskLists.from_lists(REQUESTS).pad(), "token 3 has no mask"),
        (lambda: MaskLists.cat([]), "at least one"),
    ],
)
def test_what_is_no_mask_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_masks_on_the_device_are_indexed_by_row_and_moved():
    kept = torch.tensor([[1, 0, 0], [1, 1, 1], [0, 1, 0]])
    masks = tokendraw.masks_from_logits(kept.log(), width=2, backend="portable")
    assert masks[1:].tolist() == masks[torch.tensor([1, 2])].tolist() == [[0, 1, 2], [1]]
    assert masks[-1].tolist() == [[1]]
    assert masks.to("meta").packed.is_meta


def test_a_finished_rows_logprob_can_be_multiplied_away():
    config = tokendraw.SamplerConfig(vocab_size=3, features=["logprobs"])
    table = tokendraw.RequestTable(config, "cpu", backend="portable")
    batch = table.batch([table.add(tokendraw.SamplingParams(logprobs=0)), -1])
    sampler = tokendraw.create_sampler("cpu", config, backend="portable")
    logprobs = sampler.sample(torch.zeros(2, 3), batch).logprobs
    assert logprobs.chosen[1].isnan()
    assert logprobs.finite_chosen().tolist() == [logprobs.chosen[0], 0]
