"""Config import: transformers 4 and 5 keys, the resulting specs, and refusals."""

import inspect
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import transformers

import blockspec
from blockspec.hub.config import DESCRIPTIVE_KEYS, Config
from blockspec.hub.families import FAMILIES
from blockspec.hub.settings import find_differences, resolve_settings
from blockspec.plan import make_plan
from tests.hub import tiny
from tests.hub.oracle import TOLERANCE, compute_padded_error, create_random_rows, make_module_runner
from tests.tokenizer_files import update_json

YARN = {"factor": 4.0, "original_max_position_embeddings": 512}
LONGROPE = {"short_factor": [1.0] * 48, "long_factor": [2.0] * 48}


@pytest.fixture
def load_config(tmp_path):
    def load_config(model_type, **keys):
        (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type, **keys}))
        return blockspec.load(tmp_path / "config.json")

    return load_config


@pytest.mark.parametrize(
    ("family", "legacy_keys"),
    [
        ("llama", {"rope_theta": 500.0, "rope_scaling": {"type": "linear", "factor": 2.0}, "torch_dtype": "float16"}),
        ("gpt_neox", {"rotary_pct": 0.5, "rotary_emb_base": 500}),
        ("phi", {"partial_rotary_factor": 0.25}),
        ("phi3", {"rope_scaling": {"type": "su", **LONGROPE}, "original_max_position_embeddings": 1024}),
        ("qwen2", {"use_sliding_window": True, "max_window_layers": 5, "rope_scaling": {"type": "yarn", **YARN}}),
        ("qwen2_moe", {"use_sliding_window": True, "max_window_layers": 5}),
        ("qwen3_moe", {"num_experts": 16}),
        ("gemma", {"hidden_act": "gelu"}),
        ("gemma3_text", {"rope_theta": 700.0, "rope_local_base_freq": 50.0, "sliding_window_pattern": 3}),
        ("gemma3_text", {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}),
        ("olmo3", {"rope_theta": 700.0, "rope_scaling": {"rope_type": "yarn", **YARN}}),
        ("cohere2", {"sliding_window_pattern": 2}),
        ("modernbert", {"global_rope_theta": 700.0, "local_rope_theta": 50.0, "global_attn_every_n_layers": 2}),
        ("modernbert", {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}),
        ("bloom", {"n_embed": 128, "num_attention_heads": 4}),
        ("t5", {"tie_word_embeddings": False, "feed_forward_proj": "gated-gelu"}),
    ],
)
def test_legacy_keys_match_the_config_that_transformers_migrates_them_to(load_config, family, legacy_keys):
    actual = resolve_settings(load_config(family, **legacy_keys))
    migrated_config = json.loads(transformers.AutoConfig.for_model(family, **legacy_keys).to_json_string())
    assert find_differences(actual, resolve_settings(load_config(**migrated_config))) == []
    assert find_differences(actual, resolve_settings(load_config(family))) or family == "gemma"


@pytest.mark.parametrize("family", ["llama", "granite", "qwen3", "gpt_neox", "modernbert", "t5"])
def test_inert_keys_are_accepted(load_config, family):
    inert = {"is_decoder": False, "init_method": "mup", "norm_type": "rms_norm", "rope_style": "unleaved"}
    inert |= {"use_mrope": False, "z_loss": 0.1, "pruned_heads": {}, "cross_attention_hidden_size": None}
    assert load_config(family, **inert) == load_config(family)


@pytest.mark.parametrize("family", ["bert", "roberta", "bart"])
def test_published_metadata_keys_do_not_change_the_output(family, tmp_path):
    metadata = {"replacing_rate": 0.5, "language": "english", "name": "Bert", "total_flos": 10**16, "save_step": 7}
    tiny.write_tiny_model(family, tmp_path)
    update_json(tmp_path / "config.json", metadata | {"embedding_size": 32})
    model = tiny.get_auto_class(family).from_pretrained(tmp_path)
    assert compute_padded_error(make_module_runner(blockspec.build(tmp_path)), model, create_random_rows()) < TOLERANCE


@pytest.mark.parametrize("family", FAMILIES)
def test_transformers_reads_no_descriptive_key_that_the_family_skips(family, monkeypatch):
    monkeypatch.setattr("blockspec.hub.family.DESCRIPTIVE_KEYS", ())
    config = Config({}, family)
    FAMILIES[family].read(config, FAMILIES[family].heads[0])
    config_class = type(transformers.AutoConfig.for_model(family))
    source = Path(inspect.getfile(config_class).replace("configuration_", "modeling_")).read_text(encoding="utf-8")
    source = re.sub(r"(?ms)^class \w*(Vision|MultiModal)\w*\(.*?(?=^class |\Z)", "", source)
    read_by_model = set(re.findall(r"""\bconfig(?:\.|, ")(\w+)""", source))
    assert len(read_by_model) > 5
    assert read_by_model & set(DESCRIPTIVE_KEYS) <= config.read_keys


def test_dynamic_rope_bounds_max_positions(tmp_path):
    tiny.write_tiny_model("llama:dynamic", tmp_path / "source")
    blockspec.save(tmp_path / "source", tmp_path / "checkpoint")
    for model in ("source", "checkpoint"):
        assert blockspec.load(tmp_path / model, {"max_positions": 32}).max_positions == 32
        with pytest.raises(blockspec.BlockspecError, match=r"max_positions.*dynamic"):
            blockspec.load(tmp_path / model, {"max_positions": tiny.POSITIONS + 1})
    blockspec.save(tmp_path / "checkpoint", tmp_path / "saved", format="hf")
    assert transformers.AutoConfig.from_pretrained(tmp_path / "saved").rope_parameters["rope_type"] == "dynamic"


@pytest.mark.parametrize("scaling", [{"type": "longrope", **LONGROPE}, {"type": "yarn", "factor": None}])
def test_max_positions_does_not_change_an_imported_rope_scaling(load_config, scaling):
    spec = load_config("llama", head_dim=96, rope_scaling=scaling | {"original_max_position_embeddings": 512})
    before, after = (make_plan(blockspec.load(spec, changes)) for changes in ({}, {"max_positions": 1024}))
    assert before.stack.attentions[0].rotary == after.stack.attentions[0].rotary


def test_per_layer_settings_become_overrides(load_config):
    assert load_config("gemma3_text").dump_written_keys(short=True)["overrides"] == [
        {"layers": {"start": 5, "every": 6}, "position": {"theta": 1e6}, "attention": {"window": None}}
    ]
    assert load_config("deepseek_v3").dump_written_keys(short=True)["overrides"] == [
        {"layers": {"stop": 3}, "ffn": {"width": 18432, "experts": None}}
    ]


def test_defaults_are_omitted(load_config):
    assert load_config("gpt_neox", use_parallel_residual=False).dump_written_keys(short=True).keys() == {
        *("name", "vocab_size", "d_model", "n_layers", "position", "attention", "head")
    }


@pytest.mark.parametrize(
    ("family", "keys", "message"),
    [
        ("nemotron_h", {}, "'nemotron_h' is not supported"),
        (None, {}, "no model_type"),
        ("llama", {"qk_shift": 3}, "'qk_shift'"),
        ("llama", {"rope_scaling": {"type": "linear", "factor": 2, "bend": 1}}, "'rope_scaling.bend'"),
        ("llama", {"rope_scaling": {"type": "proportional"}}, "'proportional'"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"hidden_act": "mish"}, "hidden_act = 'mish'"),
        ("llama", {"architectures": ["LlamaForVision"]}, "'LlamaForVision'"),
        ("llama", {"num_hidden_layers": 10**9}, "num_hidden_layers must be"),
        ("llama", {"num_hidden_layers": "many"}, "num_hidden_layers"),
        ("llama", {"num_attention_heads": 0}, "heads"),
        ("llama", {"num_key_value_heads": 5}, "5 equal groups"),
        ("llama", {"hidden_size": None}, "hidden_size"),
        ("mistral", {"layer_types": ["full_attention"] * 32}, "'layer_types'"),
        ("qwen3", {"layer_types": ["linear_attention"] * 32}, "'linear_attention'"),
        ("qwen3", {"layer_types": ["full_attention"]}, "1 entries for 32 layers"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention"),
        ("bert", {"position_embedding_type": "relative_key"}, "relative_key"),
        ("bert", {"is_decoder": True}, "is_decoder"),
        ("bert", {"embedding_size": 128}, "embedding_size = 128"),
        ("bert", {"pruned_heads": {"0": [1]}}, "pruned_heads"),
        ("gemma2", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("llama", {"is_causal": False}, "is_causal"),
        ("llama", {"sliding_window": 64}, "'sliding_window'"),
        ("llama", {"output_multiplier": 0.5}, "'output_multiplier'"),
        ("llama", {"norm_type": "layer_norm", "auto_map": {"AutoModel": "code.Model"}}, "'norm_type'"),
        ("gpt_neox", {"head_dim": 32}, "head_dim"),
        ("bert", {"architectures": ["BertForSequenceClassification"], "problem_type": "ranking"}, "problem_type"),
        ("falcon", {"alibi": True}, "alibi"),
        ("mpt", {"attn_config": {"qk_ln": True}}, "qk_ln"),
    ],
)
def test_errors_name_the_invalid_key(load_config, family, keys, message):
    with pytest.raises(blockspec.BlockspecError, match=f"(?s)config.json: .*{message}"):
        load_config(family, **keys)


@pytest.mark.parametrize("text", ['{"model_type": "llama"', "[]", "", "[" * 100_000])
def test_invalid_json_is_refused(tmp_path, text):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(blockspec.BlockspecError, match="JSON"):
        blockspec.load(tmp_path)


def test_reading_a_config_imports_no_numerical_or_hub_library(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "gemma2"}')
    heavy_modules = "{'numpy', 'torch', 'huggingface_hub', 'tokenizers', 'transformers'}"
    script = f"import sys, blockspec; blockspec.load(sys.argv[1]); print({heavy_modules} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True).strip() == "set()"
