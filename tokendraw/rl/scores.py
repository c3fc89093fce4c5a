"""What `score` and `score_hidden` give when more than the tokens' logprobs is asked for."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True, kw_only=True, eq=False)
class Scores:
    """As `Logprobs`, under the temperature and the masks. What was not asked for is None.

    The floats are differentiable. A padding token has 0 in `chosen`, `entropy`, `rank` and `named`.

    Attributes:
        chosen: [...], the logprob of each token.
        entropy: [...].
        rank: int32 [...], the token's place in the order, from 1; 0 if its logprob is not finite.
        top_ids: int64 [..., top], likeliest first and lower id first among equals, and then -1s.
        top: [..., top], their logprobs; -inf beside a -1.
        named: [..., ids], the logprobs of the named ids; 0 for a negative id.
    """

    chosen: Tensor
    entropy: Tensor | None = None
    rank: Tensor | None = None
    top_ids: Tensor | None = None
    top: Tensor | None = None
    named: Tensor | None = None
