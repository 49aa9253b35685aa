"""The cases in fixtures/: each one's config, recipe, tokens and way of storing its weights."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from reference_trainer import Settings

STEPS = 8
# Both divide among 2, 3, 4 and 6 ranks.
SEQ_LEN = 24
GLOBAL_BATCH = 12

PAD_ID = 7
IGNORE_ID = 3
DOCUMENT_END = 5


def learnable_tokens(
    rng: np.random.Generator, vocab_size: int, sequences: int = STEPS * GLOBAL_BATCH
) -> Tensor:
    """A noisy walk along a fixed successor table, so that the loss falls."""
    successor = rng.permutation(vocab_size)
    tokens = rng.integers(vocab_size, size=sequences * SEQ_LEN + 1)
    for position in np.flatnonzero(rng.random(len(tokens) - 1) < 0.8):
        tokens[position + 1] = successor[tokens[position]]
    return torch.from_numpy(tokens)


def ragged_tokens(rng: np.random.Generator, vocab_size: int) -> Tensor:
    """Padding, very uneven numbers of counted targets, and data that wraps in mid-batch."""
    sequences = 29
    tokens = learnable_tokens(rng, vocab_size, sequences)
    tokens[2::11] = PAD_ID
    counted = [SEQ_LEN, 0, 1, 2, *rng.integers(1, SEQ_LEN + 1, size=sequences - 4)]
    for targets, count in zip(tokens[1:].view(sequences, SEQ_LEN), counted, strict=True):
        targets[count:] = IGNORE_ID
    # A tail too short to be a sequence, which wrapping must skip.
    return torch.cat([tokens, torch.from_numpy(rng.integers(vocab_size, size=10))])


def packed_tokens(rng: np.random.Generator, vocab_size: int) -> Tensor:
    """Documents of one token, one that ends with its sequence, and one that fills a sequence."""
    tokens = learnable_tokens(rng, vocab_size)
    tokens[torch.from_numpy(rng.random(len(tokens)) < 0.1)] = DOCUMENT_END
    tokens[[0, 1, 2, SEQ_LEN - 1]] = DOCUMENT_END
    whole = tokens[SEQ_LEN : 2 * SEQ_LEN]
    whole[whole == DOCUMENT_END] = PAD_ID
    return tokens


Weights = dict[str, Tensor]


def as_head_alone(weights: Weights) -> Weights:
    """A tied weight, under the head's name."""
    return {name.replace("model.embed_tokens", "lm_head"): it for name, it in weights.items()}


def with_fused_experts(weights: Weights) -> Weights:
    """One tensor for all of a layer's experts, as transformers holds them."""
    stored = {name: weight for name, weight in weights.items() if ".experts." not in name}
    for module in {name.partition(".experts.")[0] for name in weights.keys() - stored.keys()}:
        count = len(weights[f"{module}.gate.weight"])
        gate, up, down = (
            torch.stack([weights[f"{module}.experts.{n}.{part}.weight"] for n in range(count)])
            for part in ("gate_proj", "up_proj", "down_proj")
        )
        stored[f"{module}.experts.gate_up_proj"] = torch.cat([gate, up], dim=1)
        stored[f"{module}.experts.down_proj"] = down
    return stored


def with_predictor(weights: Weights) -> Weights:
    """Some tensors of a multi-token-prediction layer, after a model's two own layers."""
    norm = weights["model.norm.weight"]
    extra = {
        "enorm": norm,
        "hnorm": norm,
        "eh_proj": norm.repeat(len(norm), 2),
        "input_layernorm": norm,
        "shared_head.norm": norm,
    }
    return weights | {f"model.layers.2.{name}.weight": it.clone() for name, it in extra.items()}


@dataclass(frozen=True)
class Case:
    """A recipe. `config` is written as it stands, so that old spellings and absent keys survive."""

    config: dict[str, Any]
    settings: Settings
    stored_as: torch.dtype = torch.float32
    files: int = 1
    tokens: Callable[[np.random.Generator, int], Tensor] = learnable_tokens
    bias_std: float = 0.0
    # Turns the weights into the tensors that the files hold.
    store: Callable[[Weights], Weights] = dict
    is_fp16: bool = False


LLAMA = {"architectures": ["LlamaForCausalLM"], "model_type": "llama"}
DEEPSEEK = {
    "architectures": ["DeepseekV3ForCausalLM"],
    "model_type": "deepseek_v3",
    "num_nextn_predict_layers": 0,
}
SMALL = {
    "vocab_size": 50,
    "hidden_size": 24,
    "intermediate_size": 36,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "rope_parameters": {"rope_type": "default", "rope_theta": 100.0},
    "tie_word_embeddings": False,
}
QWEN3 = {**SMALL, "architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3", "head_dim": 10}
QWEN3_MOE = {
    **SMALL,
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "moe_intermediate_size": 8,
}
PLAIN = Settings(STEPS, SEQ_LEN, GLOBAL_BATCH, lr=3e-3)

CASES = {
    "llama-tied-odd": Case(
        config={
            **LLAMA,
            "vocab_size": 101,
            "hidden_size": 36,
            "intermediate_size": 50,
            "num_hidden_layers": 2,
            "num_attention_heads": 6,
            "num_key_value_heads": 3,
            "head_dim": 10,
            "max_position_embeddings": 128,
            "rms_norm_eps": 1e-5,
            "rope_parameters": {"rope_type": "default", "rope_theta": 500.0},
            "tie_word_embeddings": True,
            "pad_token_id": PAD_ID,
        },
        settings=Settings(
            STEPS,
            SEQ_LEN,
            GLOBAL_BATCH,
            lr=5e-3,
            warmup_steps=3,
            decay="cosine",
            ignore_id=IGNORE_ID,
        ),
        stored_as=torch.bfloat16,
        files=2,
        tokens=ragged_tokens,
    ),
    "llama-rope3": Case(
        config={
            **LLAMA,
            "vocab_size": 64,
            "hidden_size": 48,
            "intermediate_size": 40,
            "num_hidden_layers": 2,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "max_position_embeddings": 384,
            "rms_norm_eps": 1e-6,
            # The wavelengths are 6.3, 19.9, 62.8 and up, and the bands meet at 12 and 32: the
            # first is kept, the second blended and the rest divided by the factor.
            "rope_theta": 1000.0,
            "rope_scaling": {
                "rope_type": "llama3",
                "factor": 8.0,
                "low_freq_factor": 1.5,
                "high_freq_factor": 4.0,
                "original_max_position_embeddings": 48,
            },
            "tie_word_embeddings": False,
        },
        settings=Settings(
            STEPS,
            SEQ_LEN,
            GLOBAL_BATCH,
            lr=5e-3,
            warmup_steps=2,
            decay="linear",
            betas=(0.8, 0.99),
            eps=1e-5,
            weight_decay=0.3,
            clip_norm=1.5,
        ),
        stored_as=torch.float16,
    ),
    "deepseek-yarn": Case(
        config={
            **DEEPSEEK,
            "vocab_size": 48,
            "hidden_size": 24,
            "intermediate_size": 36,
            "moe_intermediate_size": 12,
            "num_hidden_layers": 2,
            "first_k_dense_replace": 0,
            "num_attention_heads": 6,
            "num_key_value_heads": 6,
            "q_lora_rank": None,
            "kv_lora_rank": 12,
            "qk_nope_head_dim": 4,
            "qk_rope_head_dim": 12,
            "v_head_dim": 6,
            "n_routed_experts": 6,
            "n_shared_experts": 2,
            "num_experts_per_tok": 2,
            "n_group": 1,
            "topk_group": 1,
            "norm_topk_prob": False,
            "routed_scaling_factor": 1.5,
            "max_position_embeddings": 1024,
            "rms_norm_eps": 1e-5,
            "rope_interleave": False,
            # Spelt as in DeepSeek's published configs. The ramp is 0, 0, 1/3, 2/3, 1, 1, and
            # either beta at its default would change it.
            "rope_theta": 200.0,
            "rope_scaling": {
                "type": "yarn",
                "factor": 4.0,
                "mscale": 1.2,
                "mscale_all_dim": 0.7,
                "beta_fast": 8.0,
                "beta_slow": 2.0,
                "original_max_position_embeddings": 256,
            },
            "tie_word_embeddings": False,
        },
        settings=Settings(STEPS, SEQ_LEN, GLOBAL_BATCH, lr=3e-3),
    ),
    "deepseek-balanced": Case(
        config={
            **DEEPSEEK,
            "vocab_size": 60,
            "hidden_size": 20,
            "intermediate_size": 36,
            "moe_intermediate_size": 8,
            "num_hidden_layers": 3,
            "first_k_dense_replace": 1,
            "num_attention_heads": 4,
            "num_key_value_heads": 4,
            "q_lora_rank": 14,
            "kv_lora_rank": 12,
            "qk_nope_head_dim": 4,
            "qk_rope_head_dim": 8,
            "v_head_dim": 6,
            "n_routed_experts": 12,
            "n_shared_experts": 1,
            "num_experts_per_tok": 3,
            "n_group": 3,
            "topk_group": 2,
            "norm_topk_prob": True,
            "routed_scaling_factor": 2.5,
            "max_position_embeddings": 128,
            "rms_norm_eps": 1e-6,
            "rope_interleave": True,
            "rope_parameters": {"rope_type": "default", "rope_theta": 1000.0},
            "tie_word_embeddings": True,
        },
        # Tokens whose targets are ignored still count towards the load.
        settings=Settings(
            STEPS, SEQ_LEN, GLOBAL_BATCH, lr=3e-3, ignore_id=IGNORE_ID, load_balance_rate=0.01
        ),
        bias_std=0.05,
    ),
    "deepseek-aux": Case(
        config={
            **DEEPSEEK,
            **SMALL,
            "num_hidden_layers": 2,
            "num_nextn_predict_layers": 1,
            "first_k_dense_replace": 0,
            "num_key_value_heads": 4,
            "q_lora_rank": 14,
            "kv_lora_rank": 12,
            "qk_nope_head_dim": 4,
            "qk_rope_head_dim": 8,
            "v_head_dim": 6,
            "moe_intermediate_size": 8,
            "n_routed_experts": 4,
            "num_experts_per_tok": 2,
            "n_group": 1,
            "topk_group": 1,
        },
        settings=replace(PLAIN, aux_loss_coef=0.1, document_end=DOCUMENT_END),
        tokens=packed_tokens,
        bias_std=0.05,
        store=with_predictor,
    ),
    "qwen2": Case(
        config={
            **SMALL,
            "architectures": ["Qwen2ForCausalLM"],
            "model_type": "qwen2",
            "num_attention_heads": 6,
            "use_sliding_window": True,
            "sliding_window": 9,
            "max_window_layers": 2,
            "tie_word_embeddings": True,
        },
        settings=PLAIN,
        store=as_head_alone,
    ),
    "qwen3": Case(
        # Published configs give a window, and leave it off.
        config={**QWEN3, "use_sliding_window": False, "sliding_window": 4, "max_window_layers": 1},
        settings=PLAIN,
    ),
    "qwen3-packed": Case(
        config={
            **QWEN3,
            "attention_bias": True,
            "use_sliding_window": True,
            "sliding_window": 6,
            "layer_types": ["full_attention", "sliding_attention", "full_attention"],
        },
        settings=replace(PLAIN, document_end=DOCUMENT_END, ignore_id=IGNORE_ID),
        tokens=packed_tokens,
    ),
    "mistral": Case(
        config={
            **SMALL,
            "architectures": ["MistralForCausalLM"],
            "model_type": "mistral",
            "head_dim": 8,
            "sliding_window": 7,
        },
        settings=PLAIN,
    ),
    "qwen3-moe": Case(
        config={
            **QWEN3_MOE,
            "num_hidden_layers": 4,
            "decoder_sparse_step": 2,
            "num_experts": 6,
            "num_experts_per_tok": 2,
            "norm_topk_prob": True,
            "intermediate_size": 20,
        },
        settings=PLAIN,
        store=with_fused_experts,
    ),
    "qwen3-moe-aux": Case(
        config={
            **QWEN3_MOE,
            "head_dim": 8,
            "mlp_only_layers": [1],
            "num_local_experts": 8,
            "num_experts_per_tok": 3,
            "use_sliding_window": True,
            "sliding_window": 10,
        },
        settings=replace(PLAIN, aux_loss_coef=0.1, ignore_id=IGNORE_ID),
    ),
    "llama-fp16": Case(
        config={**LLAMA, **SMALL},
        # The scale grows until a step overflows.
        settings=replace(PLAIN, initial_loss_scale=2**17, loss_scale_window=1),
        is_fp16=True,
    ),
}
