"""Import and save every family, and compare with transformers."""

import json
from pathlib import Path

import pytest
import transformers

import blockspec
from blockspec.hub.families import FAMILIES
from blockspec.hub.settings import find_differences, resolve_settings
from tests.hub import tiny
from tests.hub.oracle import (
    TOLERANCE,
    compute_cached_error,
    compute_output_error,
    compute_padded_error,
    create_random_rows,
    make_module_runner,
    run_reference,
)

ROWS = create_random_rows()
OTHER_CLASSES = sorted(
    {
        (name, family.class_prefix + head.suffix)
        for name, family in FAMILIES.items()
        for head in family.heads[1:]
        if family.class_prefix + head.suffix not in ("T5WithLMHeadModel", "BartModel")  # read as the default class
    }
)


def test_every_family_has_a_tiny_model_and_a_row_in_the_docs():
    page = (Path(__file__).parents[2] / "docs/families.md").read_text(encoding="utf-8")
    assert FAMILIES.keys() == tiny.FAMILIES.keys()
    assert [name for name in FAMILIES if f"`{name}`" not in page] == []


@pytest.mark.parametrize("name", [*tiny.FAMILIES, *tiny.VARIANTS])
def test_import_and_hf_save_match_transformers(name, tmp_path):
    model = tiny.write_tiny_model(name, tmp_path / "in")
    module = blockspec.build(tmp_path / "in")
    assert compute_padded_error(make_module_runner(module), model, ROWS) < TOLERANCE
    if module.plan.generates:
        assert compute_cached_error(module, model, ROWS[0]) < TOLERANCE
    assert len(module.spec.to_yaml().splitlines()) < 40

    blockspec.save(module, tmp_path / "out", format="hf")
    loaded, report = type(model).from_pretrained(
        tmp_path / "out", output_loading_info=True, attn_implementation="eager"
    )
    assert json.loads((tmp_path / "out/config.json").read_text())["model_type"] == model.config.model_type
    assert not any(report.values())
    assert compute_output_error(run_reference(loaded, ROWS[0]), run_reference(model, ROWS[0])) < 1e-6


@pytest.mark.parametrize(("name", "class_name"), OTHER_CLASSES)
def test_non_default_heads_match_transformers(name, class_name, tmp_path):
    labels = {"id2label": {0: "no", 1: "0.5", 2: "yes"}} if "Classification" in class_name else {}
    model = tiny.write_tiny_model(name, tmp_path / "in", getattr(transformers, class_name), **labels)
    module = blockspec.build(tmp_path / "in")
    rows = [[*ROWS[0][:4], 2, *ROWS[0][4:]], [*ROWS[1], 2, 1, 1]]  # EOS inside a row, and trailing pad_token_id
    assert (
        compute_padded_error(make_module_runner(module), model, rows if "Sequence" in class_name else ROWS) < TOLERANCE
    )
    assert not labels or module.plan.head.labels == ("no", "0.5", "yes")

    blockspec.save(module, tmp_path / "out", format="hf")
    loaded = type(model).from_pretrained(tmp_path / "out", attn_implementation="eager")
    assert compute_output_error(run_reference(loaded, rows[1]), run_reference(model, rows[1])) < 1e-6


@pytest.mark.parametrize("name", FAMILIES)
def test_missing_keys_use_family_defaults(name, tmp_path):
    full = json.loads(transformers.AutoConfig.for_model(name).to_json_string(use_diff=False))
    specs = []
    for config in (full, {"model_type": name}):
        (tmp_path / "config.json").write_text(json.dumps(config))
        specs.append(blockspec.load(tmp_path / "config.json"))
    assert find_differences(*map(resolve_settings, specs)) == []
    assert specs[0].max_positions == specs[1].max_positions


@pytest.mark.parametrize("name", ["mixtral", "qwen2_moe", "deepseek_v3"])
def test_stacked_expert_tensors_are_imported(name, tmp_path):
    model = tiny.create_tiny_model(name)
    model.save_pretrained(tmp_path, save_original_format=False)
    assert compute_padded_error(make_module_runner(blockspec.build(tmp_path)), model, ROWS) < TOLERANCE
