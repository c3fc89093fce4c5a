"""A sampler for an engine that does not say beforehand how large its calls will be."""

from collections.abc import Collection
from dataclasses import replace
from logging import Logger

import torch

from .. import Sampler, SamplerConfig, create_sampler, select_backend


class GrowingSampler:
    """Holds a warm sampler, and makes a larger one when a call does not fit it."""

    def __init__(self, least: SamplerConfig, logger: Logger) -> None:
        self._config, self._logger = least, logger
        self._sampler: Sampler | None = None

    def fit(
        self,
        device: torch.device,
        vocab_size: int,
        dtypes: Collection[torch.dtype] = (),
        **sizes: int,
    ) -> Sampler:
        """`sizes` are the least values of fields of the config, such as `max_requests`."""
        sampler, config = self._sampler, self._config
        grown = {name: size for name, size in sizes.items() if size > getattr(config, name)}
        added = [dtype for dtype in dtypes if dtype not in config.dtypes]
        fits = not (grown or added) and vocab_size == config.vocab_size
        if fits and sampler is not None and device == sampler.device:
            return sampler
        dtypes = (*config.dtypes, *added)
        config = replace(config, vocab_size=vocab_size, max_rows=0, dtypes=dtypes, **grown)  # type: ignore[arg-type]
        backend = select_backend(device, config).name
        sampler = create_sampler(device, config, backend=backend)
        sampler.warmup()
        self._sampler, self._config = sampler, config
        self._logger.info(
            "tokendraw samples up to %d rows with its %s backend", config.max_rows, backend
        )
        return sampler
