"""A tiny random model of any transformers class. Nothing here uses batchloom or downloads anything."""

import copy
import inspect
import re

import torch
import transformers as tf

VOCAB = 96
FIRST_WORD = 24  # Lower ids are left for special tokens.
CLASSES = 3
WIDTH, HEADS, HEAD_SIZE = 32, 2, 16
MOST_NUMBERS = 5_000_000

# The first pattern that matches the whole name of an option gives its size. Sizes never grow.
SIZES = {
    r"(src_|tgt_|decoder_|unpadded_|output_)?vocab_size(_per_layer_input)?": VOCAB,
    r"(?!type_).*vocab(_size|_size_base)?|num_hash_buckets": 128,
    r"d_kv": 4,  # T5 does not scale its attention, so wider heads would magnify rounding.
    r"(qk_rope|qk_nope)_head_dim|rotary_dim": HEAD_SIZE // 2,
    r".*(head_dim|headdim|head_size|d_head)|dim_head|kv_channels": HEAD_SIZE,
    r".*(key_value|kv)_heads|num_query_groups|.*_heads|n_head": HEADS,
    r".*(intermediate_size|ffn_dim|ffn_hidden_size).*|d_ff|dff|dim_ff|d_inner|mlp_dim|feed_forward_size": 48,
    r".*(hidden_size|hidden_dim|embed_dim|embedding_size|embedding_dim|emb_size|_rank).*": WIDTH,
    r"d_model|n_embd|dim|emb_dim|lru_width|d_latents|(input|output)_(dim|size)|.*_(in|out|proj)_dim": WIDTH,
    r".*(num|routed|local)_experts|zero_expert_num": 4,
    r"num_experts_per_tok(en)?|moe_k|moe_topk|top_k_experts": 2,
    r"n_groups?|topk_group|num_expert_group|o_groups|mamba_n_groups": 1,
    r"(ssm_)?state_size|mamba_d_state": 8,
    r"max_position_embeddings|n_positions|max_(encoder|decoder)_position_embeddings": 512,
    # Shorter than the longest rows, so that windows slide and chunks end within them.
    r"sliding_window(_size)?|(attention_)?window_size|(mamba_|attention_)?chunk_size|attention_window": 8,
    r"local_attention|local_radius": 8,
    r"(num_|n_)?(.*(en|de)coder_)?layers|num_blocks|depth|conf_num_hidden_layers": 2,
}
LAYER_COUNTS = ("num_hidden_layers", "num_layers", "n_layers", "n_layer")

# Options that some configs leave empty, though their model needs them.
NEEDED = {"vocab_size": VOCAB, "num_key_value_heads": HEADS, "num_experts_per_tok": 2, "pad_token_id": 7}

# With these on, a random model repeats its last token whatever came before, so generation would show no leak.
SWITCHED_OFF = {"tie_word_embeddings": False, "scale_embedding": False}

MAMBA_HEADS = {"mamba_n_heads": 4, "mamba_d_head": HEAD_SIZE}
LAYOUT = {"hidden_size": 48, "coordinate_size": 8, "shape_size": 8}
T5 = {"decoder_start_token_id": 0}
# What the general rules get wrong, by model type.
SPECIAL = {
    "bamba": {**MAMBA_HEADS, "attn_layer_indices": [1]},
    "blt": {"use_cache": False},
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}}
    },
    "dbrx": {"attn_config": {"kv_n_heads": 1, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "dory": {
        **dict.fromkeys(("n_input_layers", "n_recurrent_layers", "n_output_layers"), 2),
        "num_hidden_layers": 6,
        "layer_types": ["sliding_attention", "mlp", "full_attention", "mlp", "sliding_attention", "mlp"],
    },
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1},
    "encoder-decoder": T5,
    "esmc": {"vocab_size": VOCAB},
    "falcon_h1": {**MAMBA_HEADS, "mamba_d_ssm": 2 * WIDTH},
    "funnel": {"block_sizes": [1, 1], "block_repeats": [1, 1]},
    "gemma3n_text": {"num_kv_shared_layers": 0},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": {**MAMBA_HEADS, "layer_types": ["linear_attention", "full_attention"]},
    "hunyuan_v1_dense": {"head_dim": HEAD_SIZE},
    "hunyuan_v1_moe": {"head_dim": HEAD_SIZE},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"index_num_heads": 1, "index_layers": [1], "kv_source_layers": [0, 1], "mlp_only_layers": [0]},
    "layoutlmv3": LAYOUT,
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "lilt": {"hidden_size": 48},
    "longcat_flash": {"head_dim": HEAD_SIZE // 2},
    "longt5": T5,
    "mamba2": {"num_heads": 4},
    "mimo_v2_flash": {"num_key_value_heads": 1},
    "ministral": {"head_dim": HEAD_SIZE},
    "qwen4_exp_text": {
        "indexer_n_heads": HEADS,
        "indexer_kv_heads": 1,
        "indexer_head_dim": HEAD_SIZE,
        "indexer_budget": 64,
        "indexer_compress_ratio": 4,
    },
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "reformer": {"axial_pos_embds_dim": [16, 16], "axial_pos_shape": [16, 32], "hash_seed": 0},
    "switch_transformers": T5,
    "t5": T5,
    "xlstm": {"hidden_size": 128, "embedding_dim": 128},
    "xmod": {"default_language": "en_XX"},
    "zamba": {
        "attention_hidden_size": 2 * WIDTH,
        "attention_head_dim": WIDTH,
        "num_hidden_layers": 3,
        "layers_block_type": ["linear_attention", "hybrid", "hybrid"],
    },
}


class TooLargeError(Exception):
    pass


def tiny_model(class_name, **options):
    """The model in eval mode. `options` are set on its config where that has them."""
    model_class = getattr(tf, class_name)
    config = shrink(model_class.config_class(), SWITCHED_OFF | options)
    config.num_labels = CLASSES
    with torch.device("meta"):
        outline = model_class(copy.deepcopy(config))
    size = sum(tensor.numel() for tensor in (*outline.parameters(), *outline.buffers()))
    if size > MOST_NUMBERS:
        raise TooLargeError(f"{size:,} numbers after shrinking")
    torch.manual_seed(0)
    model = model_class(config).eval()
    with torch.no_grad():
        for weight in model.parameters():
            if not weight.requires_grad:  # A fixed table, such as sinusoidal positions.
                continue
            if weight.ndim > 1:  # The usual 0.02 would leave attention flat, and a leak too small to see.
                weight.normal_(0, 0.3)
            else:  # Biases and gates start at zero, which would hide what passes through them.
                weight.add_(0.1 * torch.randn_like(weight))
    return model


def shrink(default, options):
    """A small config of the same kind as `default`."""
    values = default.to_dict()
    # Only what changes is passed on, so that the config works out its derived options afresh.
    changes = {name: size for name, value in values.items() if (size := smaller(name, value)) is not None}
    changes |= {name: value for name, value in NEEDED.items() if name in values and values[name] is None}
    changes |= {name: True for name in ("is_decoder", "add_cross_attention") if values.get(name)}  # Set by a parent.
    changes |= fewer_layers(values) | special_ids(values)
    changes |= {name: value for name, value in options.items() if name in values}
    for name in default.sub_configs:
        if (part := getattr(default, name, None)) is not None:
            changes[name] = shrink(part, options)
    taken = inspect.signature(type(default)).parameters
    changes = {name: value for name, value in changes.items() if name in taken}
    return type(default)(**changes | copy.deepcopy(SPECIAL.get(default.model_type, {})))


def smaller(name, value):
    size = next((size for pattern, size in SIZES.items() if re.fullmatch(pattern, name)), None)
    return min(size, value) if size and type(value) is int else None


def fewer_layers(values):
    """Keeps the first layer of each kind, so that a hybrid stays a hybrid, and at least two."""
    count_name = next((name for name in LAYER_COUNTS if type(values.get(name)) is int), None)
    if count_name is None or values[count_name] <= 2:
        return {}
    count = values[count_name]
    lists = {name: value for name, value in values.items() if isinstance(value, (list, tuple)) and len(value) == count}
    kinds = [[value[layer] for value in lists.values() if isinstance(value[layer], str)] for layer in range(count)]
    kept = sorted({kinds.index(kind) for kind in kinds})
    kept = kept if len(kept) > 1 else [0, 1]
    cut = {name: [smaller(name, value[layer]) or value[layer] for layer in kept] for name, value in lists.items()}
    return {count_name: len(kept), **cut}


def special_ids(values):
    """Moves special tokens below the words. Those that were the same token stay so."""
    moved, changes = {}, {}
    for name, value in values.items():
        if name.endswith(("token_id", "token_index")):
            id_ = value[0] if isinstance(value, list) and value else value
            if type(id_) is int and id_ >= 8:
                changes[name] = moved.setdefault(id_, 8 + len(moved))
    return changes
