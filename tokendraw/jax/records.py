"""What `sample` compiles for, and the pytrees that it gives back."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import jax
from jax import Array, export

OK, NAN, EMPTY, INVALID = range(4)  # `tokendraw.Status`, which would load torch


class Plan(NamedTuple):
    """What a program is compiled for, beside its arguments' shapes."""

    vocab_size: int
    with_top_k: bool  # or else top-k is off in every row, and its work is left out
    first_round_unasked: bool  # a round of rejection runs without asking whether a row needs it
    logprobs_mode: str
    max_logprobs: int


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True, eq=False)
class Logprobs:
    """As `tokendraw.Logprobs`. A row that failed or did not ask has NaN, rank 0 and empty lists.

    Attributes:
        chosen: float32 [rows], of the drawn token.
        rank: int32 [rows], its place in the order, from 1; 0 if its logprob is -inf.
        top_ids: int32 [rows, max_logprobs], likeliest first, and then -1.
        top: float32 [rows, max_logprobs], and then -inf.
        named: float32, of `logprob_token_ids`; -inf for an id out of range.
    """

    chosen: Array
    rank: Array
    top_ids: Array
    top: Array
    named: Array


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True, eq=False)
class SampleResult:
    """It unpacks as `tokens, status`.

    Attributes:
        tokens: int32 [rows], always in range.
        status: int32 [rows], values of `tokendraw.Status`. 0 is OK.
        logprobs: If any were asked for.
    """

    tokens: Array
    status: Array
    logprobs: Logprobs | None = None

    def __iter__(self) -> Iterator[Array]:
        return iter((self.tokens, self.status))


for _record in (Logprobs, SampleResult):  # so that an exported function may return them
    export.register_pytree_node_serialization(
        _record,
        serialized_name=f"tokendraw.jax.{_record.__name__}",
        serialize_auxdata=lambda _: b"",
        deserialize_auxdata=lambda _: (),
    )
