"""The built-in specs of published models."""

import json

import pytest

import blockspec
from blockspec.hub.settings import find_differences, resolve_settings
from blockspec.model import open_model
from blockspec.spec.builtin import PUBLISHED_SPEC_DIRECTORY

PARAMETER_COUNTS = {
    "gpt2": 124_439_808,
    "gpt-j-6b": 6_050_882_784,
    "pythia-70m": 70_426_624,
    "gpt-neox-20b": 20_554_567_680,
    "llama-2-7b": 6_738_415_616,
    "llama-3-8b": 8_030_261_248,
    "mistral-7b": 7_241_732_096,
    "mixtral-8x7b": 46_702_792_704,
    "gemma-2-2b": 2_614_341_888,
    "olmo-2-7b": 7_298_617_344,
    "qwen3-0.6b": 596_049_920,
    "bert-base": 109_482_240,
    "t5-small": 60_506_624,
}
PARAMETER_COUNTS_IN_BILLIONS = {"palm-8b": 8.63, "palm-540b": 540.35}
PUBLISHED_NAMES = [*PARAMETER_COUNTS, *PARAMETER_COUNTS_IN_BILLIONS, "transformer-base", "deepnet-1000"]


@pytest.mark.parametrize(("name", "count"), PARAMETER_COUNTS.items())
def test_parameter_counts(name, count):
    assert open_model(name).plan.size == count
    assert f"{count:,}" in (PUBLISHED_SPEC_DIRECTORY / f"{name}.yaml").read_text()


@pytest.mark.parametrize(("name", "billions"), PARAMETER_COUNTS_IN_BILLIONS.items())
def test_parameter_counts_rounded_in_the_paper(name, billions):
    assert open_model(name).plan.size / 1e9 == pytest.approx(billions, abs=0.01)


def test_deepnet_has_1000_layers_and_the_deepnorm_skip_scale():
    plan = open_model("deepnet-1000").plan
    assert [len(stack.layers) for stack in plan.stacks] == [500, 500]
    assert plan.stack.layers[0].steps[0].skip_scale == pytest.approx(1500**0.25)


def test_published_specs_are_all_listed_and_have_no_lint_warnings():
    assert {path.stem for path in PUBLISHED_SPEC_DIRECTORY.glob("*.yaml")} == set(PUBLISHED_NAMES)
    assert [problem for name in PUBLISHED_NAMES for problem in blockspec.lint(blockspec.load(name), name)] == []


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("gpt2", {"model_type": "gpt2"}),
        ("gpt-j-6b", {"model_type": "gptj"}),
        ("t5-small", {"model_type": "t5"}),
        ("gemma-2-2b", {"model_type": "gemma2"}),
        ("mixtral-8x7b", {"model_type": "mixtral"}),
        ("mistral-7b", {"model_type": "mistral", "rms_norm_eps": 1e-5}),
        ("llama-2-7b", {"model_type": "llama", "rms_norm_eps": 1e-5}),
        ("gpt-neox-20b", {"model_type": "gpt_neox", "hidden_act": "gelu_fast"}),
    ],
)
def test_spec_matches_the_default_config_of_its_family(name, config, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert (
        find_differences(*(resolve_settings(blockspec.load(model)) for model in (name, tmp_path / "config.json"))) == []
    )
