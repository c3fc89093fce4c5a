"""Repetition, frequency and presence. Each step rounds to float32, as the rules ask."""

import torch

from tokendraw.interface.row_requests import RowRequests


def penalised(logits: torch.Tensor, requests: RowRequests) -> torch.Tensor:
    history, window = requests.history().long(), requests.read("penalty_window")
    position = torch.arange(history.shape[1])
    counted = (history >= 0) & ((window == 0) | (position >= requests.settings.step - window))

    def count(where):
        return torch.zeros_like(logits).scatter_add(1, history.clamp(min=0), where.float())

    seen, outputs = count(counted) > 0, count(counted & (position >= requests.prompt_length()))
    repetition = requests.read("repetition_penalty")
    logits = torch.where(seen, logits * torch.where(logits > 0, 1 / repetition, repetition), logits)
    logits = logits - requests.read("frequency_penalty") * outputs
    return logits - requests.read("presence_penalty") * (outputs > 0)
