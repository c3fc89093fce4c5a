"""Calls SGLang's samplers as its scheduler does, with its own records, but with no model."""

import tempfile
from array import array

import torch
from sglang.srt.distributed import parallel_state
from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.managers.req import Req
from sglang.srt.runtime_context import SpawnRanks, publish
from sglang.srt.sampling.sampling_batch_info import SamplingBatchInfo
from sglang.srt.sampling.sampling_params import SamplingParams
from sglang.srt.sampling.sampling_params_pool import SamplingParamsPool
from sglang.srt.server_args import ServerArgs
from torch import Tensor


def start(device: str, **options: object) -> None:
    """Become the only scheduler of a server with these options."""
    ranks = SpawnRanks(world_rank=0, dp_rank=None, gpu_id=0)
    publish(ServerArgs(model_path="dummy", device=device, **options), role="scheduler", ranks=ranks)
    store = f"file://{tempfile.mkdtemp()}/store"
    parallel_state.init_distributed_environment(1, 0, store, 0, backend="gloo")
    parallel_state.initialize_model_parallel(backend="gloo")


class Step:
    """A batch of requests, each given as its `sampling_params` and any of `Req`'s options."""

    def __init__(self, requests: list[dict], vocab_size: int, device: str) -> None:
        self.reqs = [_request(row, dict(given), vocab_size) for row, given in enumerate(requests)]
        pool = SamplingParamsPool(len(requests) + 1, vocab_size, device)
        pool.admit(self.reqs)
        slots = torch.arange(1, len(requests) + 1)
        self.info = SamplingBatchInfo(vocab_size=vocab_size, device=device)
        rows = pool.gather(slots.to(device), slots)
        self.info.set_launch_state(self.reqs, rows, num_prefill_rows=0)
        self.reports = (
            any(req.return_logprob for req in self.reqs),
            [req.logprob.top_logprobs_num for req in self.reqs],
            [req.logprob.token_ids_logprob for req in self.reqs],
        )

    def call(
        self, sampler: torch.nn.Module, logits: Tensor, positions: Tensor
    ) -> tuple[Tensor, LogitsProcessorOutput]:
        """SGLang's own sampler overwrites the logits."""
        output = LogitsProcessorOutput(next_token_logits=logits)
        return sampler(output, self.info, *self.reports, positions), output


def _request(row: int, given: dict, vocab_size: int) -> Req:
    names = [name for name in SamplingParams.__struct_fields__ if name in given]
    params = SamplingParams(**{name: given.pop(name) for name in names})
    params.normalize(None)
    params.verify(vocab_size)
    req = Req(str(row), "", array("q", [0]), params, filler_seed=row, **given)
    req.kv.req_pool_idx = row + 1
    return req
