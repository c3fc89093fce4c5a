"""A tiny model whose logits are an exact function of the last token, and so equal in any batch."""

import tokenizers
import torch
import transformers
from transformers.convert_slow_tokenizer import bytes_to_unicode

VOCAB, END, THINK, END_THINKING = 256, 1, 2, 3  # any other id is the byte of that value
TABLE = (torch.randn(VOCAB, VOCAB, generator=torch.Generator().manual_seed(0)) * 2).bfloat16()
TABLE[:, END] = -40
LOOP = list(b"abcd")
TABLE[LOOP, LOOP[1:] + LOOP[:1]] = 9  # a likely loop, so that some drafts are right
TABLE[ord("t")] = TABLE[ord("t")].round()  # a row with many ties


def save_model(folder):
    """One-hot embeddings and layers that add nothing, so that the head looks up `TABLE`."""
    config = transformers.LlamaConfig(
        vocab_size=VOCAB, hidden_size=VOCAB, intermediate_size=64, num_hidden_layers=1,
        num_attention_heads=4, max_position_embeddings=128, rms_norm_eps=1e-12, eos_token_id=END,
    )  # fmt: skip
    model = transformers.LlamaForCausalLM(config).requires_grad_(False)
    model.model.embed_tokens.weight.copy_(torch.eye(VOCAB) * 16)
    model.model.layers[0].self_attn.o_proj.weight.zero_()
    model.model.layers[0].mlp.down_proj.weight.zero_()
    model.lm_head.weight.copy_(TABLE.T / 16)
    model.save_pretrained(folder)

    names = bytes_to_unicode() | {END: "<end>", THINK: "<think>", END_THINKING: "</think>"}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({v: k for k, v in names.items()}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens([names[token] for token in (END, THINK, END_THINKING)])
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>")
    wrapped.save_pretrained(folder)
