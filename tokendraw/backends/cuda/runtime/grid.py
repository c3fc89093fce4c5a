"""How a batch is dealt out to programs. The summaries, and so the tokens, do not depend on it."""

from functools import lru_cache
from typing import NamedTuple

import torch

from ....interface.limits import GROUP

_PROGRAMS_PER_UNIT = 2  # as many as fit on a multiprocessor at once
_BYTES_A_NANOSECOND = 44  # about what a lone program scans; the best delay on an H200


class Grid(NamedTuple):
    """The last fields of `arguments.Rows`."""

    parts: int
    tiles_per_part: int
    units: int = 0
    delay: int = 0


@lru_cache
def resident_programs(device: torch.device) -> int:
    if device.type != "cuda":  # interpreted: enough for rows to be split, as on a GPU
        return 16
    return torch.cuda.get_device_properties(device).multi_processor_count * _PROGRAMS_PER_UNIT


def spread(device: torch.device, rows: int, columns: int, tile: int) -> Grid:
    """Few rows are each spread over many programs."""
    tiles = max(1, -(-columns // (GROUP * tile)))
    tiles_per_part = min(tiles, -(-rows * tiles // resident_programs(device)))
    return Grid(-(-tiles // tiles_per_part), tiles_per_part)


def staggered(grid: Grid, device: torch.device, rows: int, row_bytes: int) -> Grid:
    """Start each multiprocessor's second program a row late, once the rows fill the GPU.

    Programs that start together also resolve together, and memory would idle meanwhile.
    """
    programs = resident_programs(device)
    if grid.parts > 1 or rows < 0.9 * programs:
        return grid
    units, delay = programs // _PROGRAMS_PER_UNIT, row_bytes // _BYTES_A_NANOSECOND
    return grid._replace(units=units, delay=delay)
