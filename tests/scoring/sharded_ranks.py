"""One of three processes. They score with a head that is sharded over all three, and over two."""

import faulthandler
import sys

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

from tokendraw import MaskLists, masks_from_logits, score_hidden

ROWS, VOCAB = 7, 301  # uneven shards, none of which starts on a byte of the masks


def results(function, hidden, weight, bias, tokens, **options):
    leaves = [tensor.detach().requires_grad_() for tensor in (hidden, weight, bias)]
    found = function(*leaves[:2], tokens, bias=leaves[2], **options)
    loss = found.chosen.sum() + found.entropy.sum() / 3 + found.top.exp().square().sum()
    gradients = torch.autograd.grad(loss + found.named.exp().sum(), leaves)
    return vars(found), [x.full_tensor() if isinstance(x, DTensor) else x for x in gradients]


def check(mesh):
    torch.manual_seed(0)
    hidden, weight = torch.randint(-2, 3, (ROWS, 8)) / 2, torch.randint(-2, 3, (VOCAB + 3, 8)) / 2
    bias, sizes = torch.randint(3, (VOCAB + 3,)) / 2, [3, 200, VOCAB, 1, 30, 9, VOCAB]
    kept = torch.stack([torch.randperm(VOCAB) < size for size in sizes])
    tokens = kept.float().multinomial(1)[:, 0].index_fill(0, torch.tensor([5]), -100)
    options = {"entropy": True, "rank": True, "top": 5, "named": torch.tensor([0, 150, 300])}
    options |= {"vocab_size": VOCAB, "temperature": torch.tensor([1, 0.7, 2, 1, 0, 1, 0])}
    sharded = [distribute_tensor(x, mesh, [Shard(0)]) for x in (weight, bias)]
    slots = masks_from_logits(kept.log(), width=10, backend="portable")
    for masks in (None, MaskLists.from_dense(kept).to("cpu"), slots):
        due = results(score_hidden, hidden, weight, bias, tokens, masks=masks, **options)
        found = results(score_hidden, hidden, *sharded, tokens, masks=masks, **options)
        torch.testing.assert_close(found, due)

    # As tensor parallelism leaves them: hidden states split by sequence, and a whole bias.
    split = distribute_tensor(hidden, mesh, [Shard(0)])
    whole = distribute_tensor(bias, mesh, [Replicate()])
    found = results(score_hidden, split, sharded[0], whole, tokens, masks=slots, **options)
    torch.testing.assert_close(found, due)

    with pytest.raises(ValueError, match="must score the same tokens"):
        score_hidden(hidden, sharded[0], tokens.roll(dist.get_rank()))
    with pytest.raises(ValueError, match=r"must be Shard\(0\)"):
        score_hidden(hidden, distribute_tensor(weight, mesh, [Shard(1)]), tokens)
    with pytest.raises(ValueError, match="holds no token"):
        score_hidden(hidden, sharded[0], tokens, vocab_size=100)
    print(f"{mesh.size()} ranks agree")


if __name__ == "__main__":
    faulthandler.dump_traceback_later(300, exit=True)
    dist.init_process_group("gloo", f"file://{sys.argv[2]}", rank=int(sys.argv[1]), world_size=3)
    for mesh in [DeviceMesh("cpu", ranks) for ranks in ([0, 1, 2], [1, 2])]:
        if mesh.get_coordinate() is not None:
            check(mesh)
    dist.barrier()
    dist.destroy_process_group()
