"""Methods that vLLM adds to its worker, to set the benchmark's model up and to time its sampler."""

import statistics
import sys
import time
from collections import Counter
from typing import Any

import torch
from torch import Tensor
from torch.profiler import ProfilerActivity, profile, record_function

TABLE_ROWS = 1024
_SPANS = "sample", "commit"


def logits_table(path: str, device: str | torch.device) -> Tensor:
    """The saved rows, at several shifts so that texts seldom loop."""
    rows = torch.load(path).to(device)
    return torch.stack([rows[i % len(rows)].roll(i // len(rows) * 37) for i in range(TABLE_ROWS)])


class Probe:
    model_runner: Any

    @torch.inference_mode()
    def look_up_logits(self, path: str) -> str:
        """Make the head look up a row by the last token."""
        head = self.model_runner.get_model().lm_head.weight
        scale = head.shape[1] ** 0.5
        self._look_up_states(torch.eye(TABLE_ROWS, head.shape[1]) * scale)
        head[:, :TABLE_ROWS] = logits_table(path, head.device).T / scale
        return type(self.model_runner.sampler).__module__

    @torch.inference_mode()
    def plant_head(self, weight: Tensor, states: Tensor) -> None:
        self._look_up_states(states)
        self.model_runner.get_model().lm_head.weight.copy_(weight)
        self.model_runner.sampler.step.head.expire()

    def _look_up_states(self, states: Tensor) -> None:
        """Make the layers add nothing, so that the last token picks one of these hidden states."""
        model = self.model_runner.get_model().model
        embedding = model.embed_tokens.weight
        states = states.to(embedding)
        for rows in embedding.split(len(states)):
            rows.copy_(states[: len(rows)])
        for layer in model.layers:
            layer.self_attn.o_proj.weight.zero_()
            layer.mlp.down_proj.weight.zero_()
        model.norm.weight.fill_(1)

    def screen_up_to(self, rows: int) -> int:
        """Set the largest step whose logits are left to the head, and return what it was."""
        sampler = self.model_runner.sampler
        earlier, sampler.screened_rows = sampler.screened_rows, rows
        return earlier

    def use_flashinfer(self, peers: str) -> None:
        """Only now, as vLLM would take the pack of its sampling kernels for the whole library."""
        sys.path.append(peers)
        import flashinfer.sampling  # noqa: F401

        self.model_runner.sampler.use_flashinfer = True

    def watch_sampler(self, with_head: bool = False) -> None:
        """Time the samplers' calls, with the plugin's commit that follows each."""
        self._seconds: list[float] = []
        self._rows: list[int] = []
        self._profile: profile | None = None
        runner = self.model_runner
        if with_head:
            type(runner).sample = self._timed(type(runner).sample, _SPANS[0])
            return
        for sampler in filter(None, (runner.sampler, runner.rejection_sampler)):
            type(sampler).__call__ = self._timed(type(sampler).__call__, _SPANS[0])
        if hasattr(runner.sampler, "commit"):
            runner.sampler.commit = self._timed(runner.sampler.commit, _SPANS[1])

    def _timed(self, call: Any, span: str) -> Any:
        def timed(*args: Any) -> Any:
            if self._profile is not None:
                with record_function(span):
                    return call(*args)
            if span == _SPANS[0]:
                self._seconds.append(0)
                self._rows.append(args[1].shape[0])
            start = time.perf_counter()
            output = call(*args)
            self._seconds[-1] += time.perf_counter() - start
            return output

        return timed

    def host_time(self) -> dict[str, float]:
        """Of the median step since the last time."""
        seconds, rows = statistics.median(self._seconds), statistics.median(self._rows)
        self._seconds, self._rows = [], []
        return {"host_us": seconds * 1e6, "rows": rows}

    def start_profile(self) -> None:
        torch.cuda.synchronize()
        self._profile = profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA])
        self._profile.start()

    def stop_profile(self) -> dict[str, Any]:
        """Microseconds a step on the GPU: of all work, and of each that the sampler launched."""
        assert self._profile is not None
        torch.cuda.synchronize()
        self._profile.stop()
        events, self._profile = self._profile.profiler.kineto_results.events(), None
        on_gpu = [e for e in events if e.device_type() == torch.autograd.DeviceType.CUDA]
        on_host = [e for e in events if e.device_type() != torch.autograd.DeviceType.CUDA]
        spans = [(e.start_ns(), e.end_ns()) for e in on_host if e.name() in _SPANS]
        steps = sum(e.name() == _SPANS[0] for e in on_host)
        calls = [
            e
            for e in on_host
            if e.name().startswith("cu") and any(a <= e.start_ns() <= b for a, b in spans)
        ]
        launched, every, own = {e.correlation_id() for e in calls}, 0.0, Counter[str]()
        for event in on_gpu:
            if not event.is_user_annotation():
                us = event.duration_ns() / 1e3 / steps
                every += us
                if event.correlation_id() in launched:
                    own[event.name()[:60]] += us
        waits = sum("Synchronize" in event.name() for event in calls)
        return {"step_gpu_us": every, "gpu_us": own.total(), "kernels": dict(own), "waits": waits}
