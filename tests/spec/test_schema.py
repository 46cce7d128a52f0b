import re
from pathlib import Path

import pytest
from jsonschema import Draft202012Validator

from blockspec.layers import load_plugin
from blockspec.spec import list_builtin_specs
from blockspec.spec.document import parse_document, read_document
from blockspec.spec.schema import build_json_schema, render_reference_page
from blockspec.spec.starter import STARTER
from blockspec.spec.structure import Fragment
from tests.random_specs import create_random_spec

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def validator():
    Draft202012Validator.check_schema(schema := build_json_schema())
    return Draft202012Validator(schema)


def iterate_fields(schema):
    if isinstance(schema, dict):
        yield from schema.get("properties", {}).items()
    if isinstance(schema, dict | list):
        for inner in schema.values() if isinstance(schema, dict) else schema:
            yield from iterate_fields(inner)


def test_every_field_is_described(validator):
    fields = list(iterate_fields(validator.schema))
    assert len(fields) > 150 and [name for name, field in fields if not field.get("description")] == []


def test_schema_accepts_built_in_and_random_specs(validator):
    files = [read_document(path).data for path in list_builtin_specs().values()]
    for data in [*files, parse_document(STARTER, "starter").data, *map(create_random_spec, range(60))]:
        validator.validate(data)


def test_schema_accepts_the_specs_in_the_docs(tmp_path):
    pages = [page.read_text(encoding="utf-8") for page in (ROOT / "README.md", *ROOT.glob("docs/*.md"))]
    for name, code in re.findall(r"```python\n# (\S+\.py)\n(.*?)```", "\n".join(pages), re.S):
        (tmp_path / name).write_text(code, encoding="utf-8")
        load_plugin(tmp_path / name)
    validator = Draft202012Validator(build_json_schema())
    blocks = [
        parse_document(block, "docs").data for page in pages for block in re.findall(r"```yaml\n(.*?)```", page, re.S)
    ]
    specs = [data for data in blocks if isinstance(data, dict) and data.keys() <= Fragment.model_fields.keys()]
    assert specs
    for data in specs:
        validator.validate(data)


@pytest.mark.parametrize(
    "text",
    [
        "extends: pre-norm",
        "{norm: rms, position: {scaling: yarn}, head: pooled, init: xavier, shared_layers: 2}",
        "{norm: null, ffn: {width: null, experts: null}, overrides: null}",
        "attention: {bias: false, qk_norm: rms, query_temperature: true}",
        "block: {branch_scale: inv_sqrt_d_model, order: [attention: null, ffn]}",
    ],
)
def test_schema_accepts_short_forms_nulls_and_fragments(validator, text):
    validator.validate(parse_document(text, "part").data)


@pytest.mark.parametrize(
    "data",
    [
        {"hidden_size": 8},
        {"n_layers": True},
        {"n_layers": 0},
        {"norm": "batch"},
        {"ffn": {"width": "wide"}},
        {"overrides": [{}]},
    ],
)
def test_schema_rejects_invalid_specs(validator, data):
    assert not validator.is_valid(data)


def test_the_reference_page_is_current():
    page = (ROOT / "docs/reference.md").read_text(encoding="utf-8")
    assert page == render_reference_page(), "run `python -m blockspec.spec.schema > docs/reference.md`"
