"""LoRA adapters, against a base model updated with W + scale * B A."""

import json

import pytest
import torch
from safetensors.torch import save_file

import blockspec
from tests.hub import tiny
from tests.hub.oracle import TOLERANCE, compute_padded_error, create_random_rows, make_module_runner

RANK, ALPHA = 4, 6


def write_adapter(directory, model, scales, modules_to_save=(), **config):
    """Write an adapter in PEFT's format for the modules in `scales`, and apply it to `model` in place."""
    generator, tensors = torch.Generator().manual_seed(1), {}
    for name, scale in scales.items():
        module = model.get_submodule(name)
        is_linear, is_embedding = (isinstance(module, kind) for kind in (torch.nn.Linear, torch.nn.Embedding))
        outputs, inputs = module.weight.shape if is_linear else module.weight.shape[::-1]
        lora_a, lora_b = (0.2 * torch.randn(shape, generator=generator) for shape in ((RANK, inputs), (outputs, RANK)))
        for letter, factor in zip("AB", (lora_a, lora_b), strict=True):
            tensors[f"{name}.lora_embedding_{letter}" if is_embedding else f"{name}.lora_{letter}.weight"] = factor
        module.weight = torch.nn.Parameter(
            module.weight + scale * (lora_b @ lora_a if is_linear else (lora_b @ lora_a).T)
        )
    for name in modules_to_save:
        module = model.get_submodule(name)
        module.weight = torch.nn.Parameter(module.weight + 0.3 * torch.randn(module.weight.shape, generator=generator))
        tensors[f"{name}.weight"] = module.weight.detach()
    directory.mkdir()
    save_file(
        {f"base_model.model.{name}": tensor for name, tensor in tensors.items()},
        directory / "adapter_model.safetensors",
    )
    config = {"peft_type": "LORA", "base_model_name_or_path": "../base", "r": RANK, "lora_alpha": ALPHA} | config
    targets = {"target_modules": [name.rpartition(".")[2] for name in scales], "modules_to_save": list(modules_to_save)}
    (directory / "adapter_config.json").write_text(json.dumps(config | targets | {"use_qalora": False}))


@pytest.mark.parametrize(
    ("family", "scales", "options"),
    [
        ("llama", {"model.layers.0.self_attn.q_proj": 1.5, "model.layers.1.mlp.down_proj": 1.5}, {}),
        ("llama", {"model.layers.0.self_attn.v_proj": 3.0}, {"use_rslora": True, "modules_to_save": ["model.norm"]}),
        ("llama", {"model.layers.0.mlp.up_proj": 0.5, "lm_head": 1.5}, {"alpha_pattern": {"0.mlp.up_proj": 2}}),
        ("gpt2", {"transformer.h.0.attn.c_attn": 1.5, "transformer.h.1.attn.c_proj": 1.5}, {"fan_in_fan_out": True}),
        ("gpt_neox", {"gpt_neox.layers.1.attention.query_key_value": 1.5}, {}),
        ("qwen3", {"model.embed_tokens": 1.5}, {}),  # tied, but PEFT does not adapt the head
        ("qwen3", {}, {"modules_to_save": ["lm_head"]}),
    ],
)
def test_an_adapter_is_merged_into_its_base(family, scales, options, tmp_path):
    model = tiny.write_tiny_model(family, tmp_path / "base")
    write_adapter(tmp_path / "adapter", model, scales, **options)
    errors = [
        compute_padded_error(make_module_runner(blockspec.build(tmp_path / name)), model, create_random_rows())
        for name in ("adapter", "base")
    ]
    assert errors[0] < TOLERANCE < errors[1]


@pytest.mark.parametrize("option", [{"use_dora": True}, {"peft_type": "IA3"}, {"init_lora_weights": "pissa"}])
def test_unsupported_adapter_types_are_refused(option, tmp_path):
    write_adapter(tmp_path / "adapter", tiny.write_tiny_model("llama", tmp_path / "base"), {"lm_head": 1.5}, **option)
    with pytest.raises(blockspec.BlockspecError, match=next(iter(option))):
        blockspec.load(tmp_path / "adapter")


def test_an_adapter_for_another_base_is_refused(tmp_path):
    tiny.write_tiny_model("llama", tmp_path / "base")
    write_adapter(tmp_path / "adapter", tiny.create_tiny_model("qwen2"), {"model.layers.0.self_attn.q_proj": 1.5})
    with pytest.raises(blockspec.BlockspecError, match="q_proj does not fit its base"):
        blockspec.build(tmp_path / "adapter")
