"""Seeded requests in vLLM, together and one by one. Run with TOKENDRAW_VLLM=1."""

from vllm import LLM, SamplingParams

from tokendraw.integrations.vllm import why_inactive

PROMPTS = [
    "Once upon a time",
    "The best thing about the sea, as every sailor in the port knew, was",
]

if __name__ == "__main__":
    if reason := why_inactive():
        raise SystemExit(f"the plugin is not active: {reason}")
    llm = LLM(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        dtype="float32",
        enforce_eager=True,
        max_model_len=128,
        max_num_seqs=4,
        max_num_batched_tokens=8,  # so that the prompts are split into chunks
    )
    params = [SamplingParams(temperature=0.8, top_p=0.9, seed=seed) for seed in (1, 2)]
    together = llm.generate(PROMPTS, params, use_tqdm=False)
    for prompt, settings, output in zip(PROMPTS, params, together, strict=True):
        alone = llm.generate(prompt, settings, use_tqdm=False)[0]
        print(f"together: {prompt + output.outputs[0].text!r}")
        print(f"alone:    {prompt + alone.outputs[0].text!r}")
