import sys
from math import inf

import pytest
import torch

from tokendraw import HostMasks, MaskLists, SamplingMasks, masks_from_logits
from tokendraw.rl import capture


def masks_of(supports, vocab_size=11, **options):
    logits = torch.full((len(supports), vocab_size), -inf)
    for row, kept in zip(logits, supports, strict=True):
        row[kept] = 0
    return masks_from_logits(logits, **{"width": 2, **options})


def slots(first_rows, counts):
    runs = {"first_rows": torch.tensor(first_rows), "counts": torch.tensor(counts)}
    return {**runs, "rows_per_request": 2}


def plain(lists):
    return [ids.tolist() for ids in lists], lists.tokens_per_request.tolist()


@pytest.mark.parametrize("width", [0, 2, 99])
def test_lists_hold_compact_and_wide_rows_alike(monkeypatch, width):
    monkeypatch.setattr(capture, "_CHUNK_LOGITS", 22)
    lists = HostMasks(masks_of([[4], [0, 8, 10], [], [1, 2], [3, 5, 7]], width=width)).lists()
    assert lists.token_ids.tolist() == [4, 0, 8, 10, 1, 2, 3, 5, 7]
    assert lists.offsets.tolist() == [0, 1, 4, 6, 9]
    assert lists.tokens_per_request.tolist() == [1, 1, 0, 1, 1]


def test_compact_rows_take_no_python_loop():
    def lines_run(rows):
        copy, lines, earlier = HostMasks(masks_of([[1, 2]] * rows)), [], sys.gettrace()

        def trace(*event):
            lines.append(event)
            return trace

        sys.settrace(trace)
        try:
            copy.lists()
        finally:
            sys.settrace(earlier)
        return len(lines)

    assert lines_run(3) >= lines_run(300) > 0


def test_no_rows_give_no_lists():
    assert plain(HostMasks(masks_of([])).lists()) == ([], [])
    assert plain(HostMasks(masks_of([], **slots([0], [1]))).lists()) == ([], [0])


def test_steps_join_request_by_request():
    first = masks_of([[0], [1, 2, 3], [4]], **slots([0, 2, 0], [2, 1, 0]))
    second = masks_of([[5, 6], [], [7]])
    joined = MaskLists.join([HostMasks(masks).lists() for masks in (first, second)])
    assert plain(joined) == ([[0], [1, 2, 3], [5, 6], [4], [7]], [3, 1, 1])
    with pytest.raises(ValueError, match="same number of requests"):
        MaskLists.join([joined, HostMasks(masks_of([[1]])).lists()])


def test_chunks_concatenate():
    chunks = [masks_of([[0], [1, 2, 3]], **slots([0], [2])), masks_of([[4]], **slots([0], [1]))]
    assert plain(HostMasks(SamplingMasks.cat(chunks)).lists()) == ([[0], [1, 2, 3], [4]], [2, 1])


@pytest.mark.parametrize("other", [{"vocab_size": 12}, {"width": 3}, slots([0], [1])])
def test_chunks_of_another_layout_are_refused(other):
    with pytest.raises(ValueError, match="one layout"):
        SamplingMasks.cat([masks_of([[0]]), masks_of([[0]], **other)])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rows_per_request": 2}, "first_rows and counts"),
        ({"counts": torch.tensor([1])}, "first_rows and counts"),
        (slots([0, 1], [1]), "one for each request"),
        (slots([0.0], [1]), "int32 or int64"),
        ({"vocab_size": 4}, "vocab_size=4"),
        ({"width": -1}, "width=-1"),
    ],
)
def test_a_layout_that_makes_no_sense_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        masks_from_logits(torch.zeros(1, 3), **options)


@pytest.mark.parametrize(
    "damage",
    [{"token_ids": [1, -2]}, {"offsets": [0, 3, 2]}, {"offsets": [0, 1, 1]}, {"offsets": [0, 2]}],
)
def test_lists_that_arrive_damaged_are_refused(damage):
    sound = {"token_ids": [1, 2], "offsets": [0, 1, 2], "tokens_per_request": [2]}
    assert plain(MaskLists(**sound)) == ([[1], [2]], [2])
    with pytest.raises(ValueError, match=next(iter(damage))):
        MaskLists(**sound | damage)
