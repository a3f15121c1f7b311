"""A tiny Qwen3-MoE model with one token per character."""

import string

from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast, Qwen3MoeConfig, Qwen3MoeForCausalLM

SEPARATOR = ">"
_END = "<end>"
_VOCABULARY = [_END, SEPARATOR, *string.ascii_letters, *string.digits]
_TOKEN_IDS = {token: index for index, token in enumerate(_VOCABULARY)}


def encode(text: str) -> list[int]:
    return [_TOKEN_IDS[character] for character in text]


def make_tokenizer() -> PreTrainedTokenizerFast:
    # Byte-pair encoding with no merges splits text into characters.
    tokenizer = Tokenizer(models.BPE(vocab=_TOKEN_IDS, merges=[]))
    tokenizer.decoder = decoders.Fuse()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=_END)


def make_model() -> Qwen3MoeForCausalLM:
    return Qwen3MoeForCausalLM(
        Qwen3MoeConfig(
            vocab_size=len(_VOCABULARY),
            hidden_size=64,
            moe_intermediate_size=64,
            num_hidden_layers=2,
            num_attention_heads=2,
            num_key_value_heads=2,
            head_dim=32,
            num_experts=4,
            num_experts_per_tok=2,
            norm_topk_prob=True,
            max_position_embeddings=64,
            initializer_range=0.08,
            eos_token_id=_TOKEN_IDS[_END],
        )
    )
