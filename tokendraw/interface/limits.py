"""The largest sizes that tokendraw accepts, and the numbers that the contract fixes."""

MAX_VOCAB_SIZE = 2**20
MAX_ROWS = 2**20
MAX_REQUESTS = 2**20
MAX_COUNTER = 2**31 - 1  # steps and sample indices: some devices hold no wider integer

DTYPE_NAMES = ("float16", "bfloat16", "float32")
FLOAT32_MAX = 3.4028234663852886e38
GROUP = 64  # tokens that share one noise floor
TOP_P_MARGIN = 1 - 2**-20  # keeps round values of top_p off the boundary
