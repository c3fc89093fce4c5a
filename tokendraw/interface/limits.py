"""The largest sizes that tokendraw accepts, and the numbers that the contract fixes."""

MAX_VOCAB_SIZE = 2**20
MAX_ROWS = 2**20
MAX_REQUESTS = 2**20
MAX_COUNTER = 2**31 - 1  # steps and sample indices: some devices hold no wider integer
MAX_HISTORY = 2**22
MAX_LOGPROBS = 2048  # of the likeliest tokens, and again of named ones
MAX_BANNED_SEQUENCES = 2**14
MAX_SEQUENCE = 32  # tokens in a banned sequence or a thinking marker
MAX_CLOSING = 128  # tokens in a thinking message and the end marker after it
MAX_BREAKER_SEQUENCES = 128
MAX_SPARED = 64  # ids that XTC spares
MAX_MATCH = 64  # the longest repeat that n-gram bans, DRY and watermark contexts look at
MAX_DRAFTS = 64
MAX_PENALTY = 1e30  # leaves room to multiply by any count

DTYPE_NAMES = ("float16", "bfloat16", "float32")
FLOAT32_MAX = 3.4028234663852886e38
GROUP = 64  # tokens that share one noise floor
TOP_P_MARGIN = 1 - 2**-20  # keeps round values of top_p and typical_p off the boundary
