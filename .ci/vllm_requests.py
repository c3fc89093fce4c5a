"""The requests that the engine checks send, and what the reference backend says each is due."""

import math

from engine_model import END, END_THINKING, LOOP, TABLE, THINK, VOCAB

import tokendraw

TOKENS = 8
PATTERN, LETTERS, DIGITS = "([a-f][0-9])+", list(b"abcdef"), list(b"0123456789")
PENALTIES = {"repetition_penalty": 1.2, "frequency_penalty": 0.25}
REQUESTS = [
    (range(4, 45), {"seed": 1}),
    ([7, 8, 9], {"seed": 2, "temperature": 0.7, "top_p": 0.9}),
    (range(50, 77), {"seed": -3, "temperature": 1.5, "top_k": 12, "logprobs": 3}),
    (b"t", {"temperature": 0, "logprobs": 3, "presence_penalty": 0.5}),
    (LOOP * 3, {"seed": 2**63 - 1, "top_k": 2, "top_p": 0.95, "logprobs": 5}),
    (LOOP * 6, {"seed": 6, **PENALTIES}),
    ([9, 4], {"seed": 7, "allowed_token_ids": list(range(100, 140)), "presence_penalty": 1.0}),
]
NOT_WITH_DRAFTS = [  # vLLM itself refuses these settings then
    (range(90, 110), {"seed": 8, "temperature": 2.0, "min_p": 0.2, "logprobs": 3}),
    ([4, 4], {"seed": 9, "logit_bias": {30: 6.0, 31: 6.0}}),
]
V2_REQUESTS = [
    (LOOP * 2, {"seed": 10, "bad_words": ["bc", "7"], "logprobs": 2}),
    (LOOP, {"seed": 11, "regex": PATTERN, "logprobs": 8, **PENALTIES}),
    (b"at", {"seed": 12, "top_p": 0.99, "logprob_token_ids": [97, 5]}),
    (LOOP * 2, {"seed": 13, "min_tokens": TOKENS, "stop_token_ids": [LOOP[1]]}),
]
THINKER = ([THINK, *LOOP], {"seed": 14, "thinking_token_budget": 7})
ASSISTED = [  # these need vLLM's own code, and make their neighbours' steps use it
    (b"ab", {"seed": 15, "bad_words": ["bc"]}),  # the prompt ends with the start of the word
    (b"t", {"seed": 16, "regex": PATTERN, "min_tokens": 3}),
    (b"t", {"seed": 17, "logprobs": -1}),
    (LOOP, {"seed": 18, "extra_args": {"ban": LOOP[0]}}),
]


def due_steps(prompt, settings, mode):
    """Yields the result of each step. What tokendraw names otherwise is worked out here."""
    settings, output = dict(settings), []
    words = [list(word.encode()) for word in settings.pop("bad_words", ())]
    words += [[token] for token in settings.pop("extra_args", {}).values()]
    has_grammar = settings.pop("regex", None)
    if budget := settings.pop("thinking_token_budget", None):
        markers = {"thinking_start_ids": [THINK], "thinking_end_ids": [END_THINKING]}
        settings |= {"thinking_budget": budget, **markers}
    if "min_tokens" in settings:
        settings["stop_token_ids"] = [END, *settings.get("stop_token_ids", ())]
    if settings.get("logprobs") == -1:
        settings["logprobs"] = VOCAB
    for _ in range(TOKENS):
        logits = TABLE[[*prompt, *output][-1]].float()
        if has_grammar:
            allowed = DIGITS if len(output) % 2 else LETTERS + [END] * bool(output)
            logits[[token not in allowed for token in range(VOCAB)]] = -math.inf
        banned = [w[-1] for w in words if len(w) == 1 or output[1 - len(w) :] == w[:-1]]
        result = tokendraw.sample(
            logits[None], **settings, banned_token_ids=banned, prompt_ids=list(prompt),
            output_ids=list(output), logprobs_mode=f"vllm:{mode}", mask_width=VOCAB,
            backend="reference",
        )  # fmt: skip
        output.append(int(result.tokens))
        yield result
