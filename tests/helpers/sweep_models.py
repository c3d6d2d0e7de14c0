"""A tiny random model of any architecture in transformers, made by shrinking its default configuration."""

import copy
import functools
import re

import torch
import transformers
from transformers.models.auto import modeling_auto

VOCABULARY = 160
WINDOW = 4
_WIDTH, _HEADS, _HEAD_DIM = 32, 2, 16
_MAX_PARAMETERS = 80_000_000

# The heads that can generate come first, so that generation is tried wherever it exists.
_PREFERRED = ["IMAGE_TEXT_TO_TEXT", "SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "MASKED_LM", "CAUSAL_LM"]
_DEPTH = r"(num|n)_(\w+_)?layers?|depth|layers|(en|de)coder_layers|speech_encoder_layers|num_blocks"
_NO_DEPTH = r".*(shared|dense|nextn|mtp|hash|feat_extract|window).*"
# A whole number takes the value of the first pattern that its name matches, unless it is smaller already.
_SIZES = {
    r".*(vocab_size|vocab_size_per_layer_input|vocab_size_base)|.*hash_byte_group_vocab": VOCABULARY,
    r"(\w+_)?sliding_window(_size)?|attention_chunk_size|local_attention|attention_window|index_topk": WINDOW,
    r"index_(kpool|block_size|topk_blocks)|indexer_compress_ratio": WINDOW // 2,
    r"indexer_budget": WINDOW,
    r"image_embedding_size": 4,
    r"num_pos_feats": _WIDTH // 2,
    r"upsample_groups|output_channels": _WIDTH,
    r"\w*qk_(nope|rope)_head_dim|rotary_dim": _HEAD_DIM // 2,
    r".*(head_dim|d_head|dim_head)|d_kv|kv_channels": _HEAD_DIM,
    r"mamba_d_ssm": 2 * _WIDTH,
    r"mamba_(n|num)_heads|n_mamba_heads": 2 * _WIDTH // _HEAD_DIM,
    r".*(key_value|kv)_heads|(mamba_)?n_groups?|topk_group": 1,
    r".*heads?|num_experts_per_tok\w*|moe_top_?k|moe_k|top_k_experts": _HEADS,
    r".*experts|.*d_state|.*state_size|.*chunk_size|num_queries|num_conv_pos_embedding(s|_groups)": 4,
    r".*(hidden_size|intermediate_size|_dim|_dims|_rank|_units|_width|lowrank|embedding_size|projection_size)": _WIDTH,
    r"(hidden|intermediate)_size_\w+|d_(model|ff|inner|embed)|n_(embd|inner)|dim|dim_feedforward": _WIDTH,
}
_KEPT = r".*(input_dim|feature_dim|mel_dim|patch_dim|in_dim|image_width)"  # sizes of the input
# Settings that some defaults leave unset, although the model needs them or they would go untested.
_UNSET = {"head_dim": _HEAD_DIM, "num_key_value_heads": _HEADS, "vocab_size": VOCABULARY, "sliding_window": WINDOW}
_UNSET |= {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2, "prediction_length": 4}
_UNSET |= {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": _WIDTH}
_UNSET |= {"indexer_n_heads": _HEADS, "indexer_kv_heads": 1, "indexer_head_dim": _HEAD_DIM}
_UNSET |= {"indexer_budget": WINDOW, "indexer_compress_ratio": WINDOW // 2}
_UNSET |= {"attn_layer_indices": [1], "vocabulary_map": {"<image>": 100, "<|extra_200|>": 101}, "pad_token_id": 1}
_KINDS = transformers.configuration_utils.ALLOWED_LAYER_TYPES
_SPARSE = "indexed_attention" if "indexed_attention" in _KINDS else "minimax_m3_sparse"  # its name in 5.17
_BLOCKS = {"layer_types": ["full_attention", _SPARSE], "num_attention_heads": 4, "num_key_value_heads": 2}
_HYBRID = {"num_hidden_layers": 3, "layers_block_type": ["hybrid", "linear_attention", "hybrid"]}
_HYBRID |= {"attention_hidden_size": 2 * _WIDTH, "attention_head_dim": _WIDTH, "num_key_value_heads": _HEADS}
_ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [3, 3, 2]}
_COMPASS = {"layer_types": ["sliding_attention", "full_attention"]}
_COMPASS |= {"rope_parameters": {"sliding_attention": _ROPE, "full_attention": None}}
# What the shrinking cannot guess. A key with dots is a path into the configuration's parts.
_HINTS = {
    "apertus1p5": {
        **{"image_token_offset": 128, "vision_config.codebook_size": 16, "vision_config.base_channels": _WIDTH},
        **{"audio_token_offset": 144, "audio_config.codebook_size": 16, "text_config.output_vocab_size": 128},
    },
    "bailing_hybrid": {"num_expert_group": 1, "num_experts_per_token": 2},
    "blip-2|instructblip.*": {"image_token_index": 5, "video_token_index": 5, "num_query_tokens": 1},
    "blt": {"use_cache": False, "patch_in_forward": False, "patcher_config.hidden_size": _WIDTH},
    "cohere_compass": {f"text_config.{key}": x for key, x in _COMPASS.items()},
    "cohere_compass_text": _COMPASS,
    "dbrx": {"attn_config.rope_theta": 1e4, "attn_config.clip_qkv": 8.0, "ffn_config.hidden_size": _WIDTH},
    "d_fine|deimv2|pp_doclayout_v.|rt_detr(_v2)?": {"d_model": _WIDTH, "decoder_in_channels": [_WIDTH] * 3},
    "dots3_note": {"vision_config.adapter_in_dim": _WIDTH, "audio_config.adapter_input_size": _WIDTH},
    "emu3": {"vq_config.base_channels": _WIDTH, "vq_config.codebook_size": _WIDTH},
    "esmc": {"num_key_value_heads": _HEADS, "vocab_size": VOCABULARY},
    "falcon_h1": {"mamba_d_ssm": 64, "mamba_n_heads": 4, "mamba_d_head": 16},
    "kolibri1_1": {
        "layer_types": ["sliding_attention", "indexed_attention", "indexed_attention", "indexed_attention"],
        **{"num_hidden_layers": 4, "index_layers": [1, 3], "kv_source_layers": [0, 1, 1, 1], "mlp_only_layers": [0]},
        **{"index_pool_size": 8, "index_compression": 2, "index_num_local_tokens": 1, "index_num_sink_tokens": 1},
    },
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "mamba2": {"num_heads": 4},
    "minimax_m3_vl": {f"text_config.{key}": x for key, x in _BLOCKS.items()},
    "minimax_m3_vl_text": _BLOCKS,
    "moonshine_streaming": {"num_key_value_heads": _HEADS},
    "xmod": {"default_language": "en_XX"},
    "zamba": _HYBRID | {"n_mamba_heads": 2},
    "zamba2": _HYBRID | {"hybrid_layer_ids": [0, 2], "mamba_headdim": _HEAD_DIM, "num_query_groups": _HEADS},
}


def names():
    """Every model type that an auto class can load."""
    return sorted({name for mapping in _mappings() for name in mapping})


def model_class(name):
    found = next(mapping[name] for mapping in _mappings() if name in mapping)
    return getattr(transformers, found if isinstance(found, str) else found[0])


def _mappings():
    first = [f"MODEL_FOR_{x}_MAPPING_NAMES" for x in _PREFERRED] + ["MODEL_MAPPING_NAMES"]
    return [getattr(modeling_auto, x) for x in first + sorted(dir(modeling_auto)) if re.fullmatch("MODEL.*_NAMES", x)]


def configs(name):
    """Yields functions that each make a configuration, the smallest first. No one way to shrink suits every model."""
    kind = model_class(name).config_class
    hints = next((x for pattern, x in _HINTS.items() if re.fullmatch(pattern, name)), {})
    for narrow, depth, grouped in [(1, 2, 1), (1, 2, 0), (1, 6, 0), (4, 2, 0), (1, None, 0), (0, 2, 0), (0, None, 0)]:

        def make(narrow=narrow, depth=depth, grouped=grouped):
            settings = _shrunk(kind().to_dict(), narrow, depth, grouped)
            for path, value in hints.items():
                *parts, key = path.split(".")
                functools.reduce(dict.get, parts, settings)[key] = value
            return kind.from_dict(settings)

        yield make


def _shrunk(settings, narrow, depth, grouped):
    result = copy.deepcopy(settings)
    for key, value in settings.items():
        if not isinstance(key, str):
            continue
        if value is None and narrow:
            result[key] = _UNSET.get(key)
        elif isinstance(value, dict):
            result[key] = _shrunk(value, narrow, depth, grouped)
        elif isinstance(value, float) and re.search("drop|jitter|mask_(time|feature)_prob", key):
            result[key] = 0.0
        elif value == "relu" and "act" in key:
            result[key] = "gelu"  # at a kink, rounding alone changes the gradient
        elif isinstance(value, float) and key == "attn_logit_softcapping":
            result[key] = 2.0  # low enough to matter
        elif type(value) is int and re.search(r"token_(id|index)$|_id$", key) and value >= VOCABULARY:
            result[key] = 100 + value % (VOCABULARY - 100)  # above the tokens of the inputs
        elif isinstance(value, list) and key.endswith("token_id"):
            result[key] = [x if x < VOCABULARY else 100 + x % (VOCABULARY - 100) for x in value]
        elif type(value) is int and (narrow or "vocab" in key) and not re.fullmatch(_KEPT, key):
            size = next((size for pattern, size in _SIZES.items() if re.fullmatch(pattern, key)), value)
            size *= narrow if size == _WIDTH else 1
            result[key] = min(value, _HEADS if size == 1 and key.endswith("heads") and not grouped else size)
        elif key == "depths" and isinstance(value, list) and depth:
            result[key] = [min(x, 2) for x in value]
    if type(settings.get("image_size")) is int and type(settings.get("patch_size")) is int and narrow:
        result["image_size"] = settings["image_size"] if "depths" in settings else 4 * settings["patch_size"]
    if narrow and settings.get("qk_rope_head_dim") is not None:  # latent: no groups, and `head_dim` is the rotary part
        result["num_key_value_heads"] = result.get("num_attention_heads")
        if settings.get("head_dim") == settings["qk_rope_head_dim"]:
            result["head_dim"] = result["qk_rope_head_dim"]
    if narrow and "mm_tokens_per_image" in settings:
        result["mm_tokens_per_image"] = 4
    if narrow and "rope_parameters" in result:
        _fit_rotary_sections(result)
    if depth:
        _keep_few_layers(result, depth)
    return result


def _fit_rotary_sections(settings):
    """Rotary embeddings over time, height and width share the pairs of a head among the three."""
    rope = settings["rope_parameters"] or {}
    if "mrope_section" in rope or re.search("vl|omni|glm4v|ocr|qwen3_5|image", settings.get("model_type", "")):
        pairs = int(settings.get("qk_rope_head_dim") or _HEAD_DIM * rope.get("partial_rotary_factor", 1)) // 2
        if "rope_type" in rope and "vision" not in settings.get("model_type", ""):
            rope["mrope_section"] = [pairs // 3 + (x < pairs % 3) for x in range(3)]


def _keep_few_layers(settings, depth):
    """Lists with an entry for each layer keep one layer of each kind."""
    for key, count in list(settings.items()):
        if type(count) is not int or not re.fullmatch(_DEPTH, str(key)) or re.fullmatch(_NO_DEPTH, key):
            continue
        lists = [name for name, x in settings.items() if isinstance(x, list) and len(x) == count > depth]
        kinds = [[settings[name][layer] for name in lists if "type" in name] for layer in range(count)]
        kept = sorted({*range(min(depth, count)), *map(kinds.index, kinds)})
        settings[key] = len(kept)
        for name in ("per_layer_config", "out_features", "out_indices", "stage_names") if count > depth else ():
            settings.pop(name, None)  # they name layers by number, and the configuration makes them anew
        settings.update({name: [settings[name][layer] for layer in kept] for name in lists})
    if set(settings.get("layer_types") or ()) == {"linear_attention"} and "num_attention_heads" in settings:
        settings["layer_types"][-1] = "full_attention"
    if settings.get("first_k_dense_replace"):
        settings["first_k_dense_replace"] = 1


def build(name, config, attention, weights=None):
    """Without `weights`, it draws some that give scores a spread of about 1, so that a wrong mask or scale shows."""
    kind = model_class(name)
    if weights is None:
        with torch.device("meta"):
            size = kind._from_config(copy.deepcopy(config), attn_implementation=attention).num_parameters()
        if size > _MAX_PARAMETERS:
            raise MemoryError(f"{size:,} parameters")
    torch.manual_seed(0)
    model = kind._from_config(copy.deepcopy(config), attn_implementation=attention, dtype=torch.float32).eval()
    if weights is not None:
        model.load_state_dict(weights)
        return model
    with torch.no_grad():
        for key, x in model.named_parameters():
            if not x.is_floating_point():
                continue
            if x.dim() > 1:
                x.normal_(std=(x.shape[-1] if "expert" in key else max(x[0].numel(), 1)) ** -0.5)
            elif x.numel() and "norm" not in key:
                # Gates and layer scales often start at or near zero, which would hide their layer.
                size = x.nan_to_num_().abs().max()
                x.add_(0.2 * torch.randn_like(x) * (1 if size < 1e-3 else size.clamp(max=1)))
    return model
