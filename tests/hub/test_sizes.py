"""Each family at its default config and at the sizes of released models, against transformers on the meta device."""

import pytest
import torch
import transformers

import blockspec
from blockspec.hub import simplify
from blockspec.hub.families import FAMILIES
from blockspec.plan import make_plan
from tests.hub import tiny


def make_sizes(width, layer_count, head_count, ffn_width, **keys):
    names = ("hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size")
    return dict(zip(names, (width, layer_count, head_count, ffn_width), strict=True)) | keys


EQUAL_FACTORS = {"rope_type": "llama3", "factor": 16.0, "low_freq_factor": 1.0, "high_freq_factor": 1.0}
EQUAL_FACTORS |= {"original_max_position_embeddings": 8192}
RELEASED_SIZES = [
    ("albert", make_sizes(768, 12, 12, 3072)),
    ("albert", make_sizes(2048, 24, 16, 8192)),
    ("electra", make_sizes(768, 12, 12, 3072, embedding_size=768)),
    ("roberta", make_sizes(1024, 24, 16, 4096, type_vocab_size=1, max_position_embeddings=514)),
    ("modernbert", make_sizes(1024, 28, 16, 2624)),
    ("gpt2", {"n_embd": 1600, "n_layer": 48, "n_head": 25}),
    ("gpt_neox", make_sizes(512, 6, 8, 2048)),
    ("opt", {"hidden_size": 1024, "num_attention_heads": 16, "ffn_dim": 4096, "word_embed_proj_dim": 512}),
    ("bloom", {"hidden_size": 1024, "n_layer": 24, "n_head": 16}),
    ("falcon", {"hidden_size": 8192, "num_attention_heads": 128, "new_decoder_architecture": True, "num_kv_heads": 8}),
    ("llama", make_sizes(2048, 16, 32, 8192, num_key_value_heads=8, tie_word_embeddings=True)),
    ("mistral", make_sizes(5120, 40, 32, 14336, head_dim=128, sliding_window=None)),
    ("qwen2", make_sizes(896, 24, 14, 4864, num_key_value_heads=2, tie_word_embeddings=True)),
    ("qwen3", make_sizes(1024, 28, 16, 3072, num_key_value_heads=8, tie_word_embeddings=True)),
    ("phi", make_sizes(2560, 32, 32, 10240, partial_rotary_factor=0.4)),
    ("gemma", make_sizes(2048, 18, 8, 16384, num_key_value_heads=1)),
    ("gemma2", make_sizes(4608, 46, 32, 36864, num_key_value_heads=16, head_dim=128, query_pre_attn_scalar=144)),
    ("gemma3_text", make_sizes(1152, 26, 4, 6912, num_key_value_heads=1, sliding_window=512)),
    ("gpt_oss", {"num_hidden_layers": 24, "num_local_experts": 32}),
    ("llama4_text", {"rope_scaling": EQUAL_FACTORS, "max_position_embeddings": 10 << 20}),
    ("llama4_text", {"num_local_experts": 128, "interleave_moe_layer_step": 2, "use_qk_norm": False}),
    ("t5", {"d_model": 1024, "d_ff": 16384, "d_kv": 128, "num_heads": 32, "num_layers": 24}),
    ("bart", {"decoder_layers": 6}),
    ("marian", {"d_model": 512, "encoder_layers": 6, "decoder_layers": 6, "scale_embedding": True}),
]


@pytest.mark.parametrize(("family", "keys"), [*((family, {}) for family in FAMILIES), *RELEASED_SIZES])
def test_parameter_count(family, keys, tmp_path):
    keys = {"num_key_value_heads": 8} if family == "nemotron" else keys  # its default of None cannot be built
    config = transformers.AutoConfig.for_model(family, **keys)
    config.save_pretrained(tmp_path)
    with torch.device("meta"):
        model = tiny.get_auto_class(family).from_config(config)
    expected = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    expected += sum(buffer.numel() for name, buffer in model.named_buffers() if name == "final_logits_bias")
    assert make_plan(blockspec.load(tmp_path)).size == expected


def test_llama4_keeps_its_default_query_temperature(tmp_path):
    transformers.AutoConfig.for_model("llama4_text").save_pretrained(tmp_path)
    attentions = make_plan(blockspec.load(tmp_path)).stack.attentions
    assert {(attention.rotary is None, attention.temperature) for attention in attentions} == {
        (False, None),
        (True, (8192, 0.1)),
    }


@pytest.mark.parametrize(
    ("function", "replacement"),
    [
        ("_build_layer_selector", lambda indices, count: [0]),
        ("_drop_implied_defaults", lambda flat: flat | {"final_norm": False}),
    ],
)
def test_a_simplification_that_changes_the_plan_is_refused(function, replacement, tmp_path, monkeypatch):
    transformers.AutoConfig.for_model("gemma2").save_pretrained(tmp_path)
    monkeypatch.setattr(simplify, function, replacement)
    with pytest.raises(blockspec.BlockspecError, match="changed its architecture"):
        blockspec.load(tmp_path)
