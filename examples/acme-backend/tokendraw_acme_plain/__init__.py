"""Offers a backend that is written from scratch, with penalties and logprobs."""

import tokendraw


def create(device, config):
    from .sampler import PlainSampler  # late, so that listing backends loads no torch

    return PlainSampler(device, config)


@tokendraw.hookimpl
def tokendraw_backends():
    return [
        tokendraw.Backend(
            name="acme-plain",
            device_types=("cpu",),
            priority=1,
            probe=lambda device: None,
            create=create,
            dtypes=("float32",),
            features=("penalties", "logprobs"),
        )
    ]
