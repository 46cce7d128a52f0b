"""The language as JSON Schema, for editors, and as a reference page: `python -m blockspec.spec.schema`."""

import inspect
import json
from typing import Any

from blockspec.fields import Section
from blockspec.layers.norm import NORM_PLUGINS
from blockspec.layers.sublayer import BUILTIN_SUBLAYERS, SUBLAYER_PLUGINS
from blockspec.spec.model import KEY_ORDER
from blockspec.spec.structure import FORMAT_VERSION, Fragment

Schema = dict[str, Any]

NULL, BOOLEAN = {"type": "null"}, {"type": "boolean"}
SHORT_FORM_KEYS = dict.fromkeys(
    ("Norm", "QkNorm", "RopeScaling", "Position", "Head", "HeadTransform", "Init"), "type"
) | {
    "BranchScale": "init",
    "SharedLayers": "sets",
}
BOOLEAN_SHORT_FORMS: dict[str, Schema] = {
    "AttentionBias": BOOLEAN,
    "QkNorm": BOOLEAN,
    "QueryTemperature": BOOLEAN,
}
TYPE_NAMES = {
    "integer": "integer",
    "number": "number",
    "boolean": "`true`, `false`",
    "string": "text",
    "object": "mapping",
}


def build_json_schema() -> Schema:
    """Return the schema of one file. Required keys are optional in it, since `extends` may supply them."""
    root = Fragment.model_json_schema()
    definitions = root.pop("$defs")
    nested_definitions = _add_plugins(root, definitions)
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        **_build_section_schema(root, definitions),
        "title": f"blockspec, format version {FORMAT_VERSION}",
        "description": "A transformer architecture.",
        "$defs": {
            name: _add_short_forms(name, _build_section_schema(definition, definitions))
            for name, definition in definitions.items()
        }
        | nested_definitions,
    }


def _add_plugins(root: Schema, definitions: Schema) -> Schema:
    """Add each plug-in's keys, and return the definitions of the models that their fields refer to."""
    nested_definitions = {}

    def get_properties(cls: type[Section], kind: str) -> Schema:
        schema = cls.model_json_schema(ref_template=f"#/$defs/{kind}.{{model}}")
        nested_definitions.update({f"{kind}.{name}": inner for name, inner in schema.get("$defs", {}).items()})
        return {name: {"description": "", **field} for name, field in schema["properties"].items()}

    for kind, sublayer in SUBLAYER_PLUGINS.get_classes().items():
        description = inspect.cleandoc(sublayer.__doc__ or f"The plug-in sublayer `{kind}`.")
        mapping = {"type": "object", "additionalProperties": False, "properties": get_properties(sublayer, kind)}
        definitions[kind] = mapping | {"description": description}
        for section in (root, *(definitions[name] for name in ("Step", "Override", "Encoder"))):
            section["properties"][kind] = {"$ref": f"#/$defs/{kind}", "description": description}
    for kind, norm in NORM_PLUGINS.get_classes().items():
        for properties in (definitions[name]["properties"] for name in ("Norm", "QkNorm")):
            properties["type"]["enum"] = [*properties["type"]["enum"], kind]
            properties |= get_properties(norm, kind) | properties
    return nested_definitions


def _get_reference_name(reference: Schema) -> str:
    return str(reference["$ref"]).rpartition("/")[2]


def _list_alternatives(schema: Schema) -> list[Schema]:
    """Return the alternatives of `schema`, excluding null."""
    if "anyOf" in schema:
        return [form for inner in schema["anyOf"] for form in _list_alternatives(inner)]
    form = {name: value for name, value in schema.items() if name not in ("title", "description", "default")}
    return [] if form == NULL else [form]


def _build_section_schema(section: Schema, definitions: Schema) -> Schema:
    """Return the schema of `section`, with null allowed for every optional key."""
    properties = {}
    for name, field in section["properties"].items():
        null_alternatives = [] if name in section.get("required", ()) else [NULL]
        # pydantic omits duplicate descriptions.
        described = field if "description" in field else definitions[_get_reference_name(field)]
        properties[name] = {
            "description": described["description"],
            "anyOf": [*_list_alternatives(field), *null_alternatives],
        }
        if field.get("default") not in (None, {}, [], ""):
            properties[name]["default"] = field["default"]
    return section | {"properties": properties}


def _add_short_forms(name: str, mapping: Schema) -> Schema:
    short_forms = _list_alternatives(mapping["properties"][SHORT_FORM_KEYS[name]]) if name in SHORT_FORM_KEYS else []
    short_forms += [BOOLEAN_SHORT_FORMS[name]] if name in BOOLEAN_SHORT_FORMS else []
    short_forms += [{"enum": [*BUILTIN_SUBLAYERS, *SUBLAYER_PLUGINS.classes]}] if name == "Step" else []
    return {"description": mapping["description"], "anyOf": [mapping, *short_forms]} if short_forms else mapping


def render_reference_page() -> str:
    """Return the Markdown reference page of all keys."""
    schema = build_json_schema()
    sections: dict[str, Schema] = {}

    def format_values(form: Schema) -> str:
        if "$ref" in form:
            name = _get_reference_name(form)
            sections.setdefault(name, schema["$defs"][name])
            return f"[{name}](#{name.lower()})"
        if choices := form.get("enum") or ([form["const"]] if "const" in form else []):
            return ", ".join(f"`{choice}`" for choice in choices)
        if form["type"] == "array":
            return f"list of {format_values(form['items'])}" if "items" in form else "list"
        return "multiple, as `4x`" if "pattern" in form else TYPE_NAMES[form["type"]]

    def format_table(properties: Schema) -> list[str]:
        rows = ["| Key | Values | Default | Meaning |", "|---|---|---|---|"]
        for name, field in properties.items():
            default = "`" + json.dumps(field["default"]).strip('"') + "`" if "default" in field else ""
            values = "; ".join(map(format_values, _list_alternatives(field)))
            rows.append(f"| `{name}` | {values} | {default} | {field['description']} |")
        return rows

    top_level = {name: schema["properties"][name] for name in sorted(schema["properties"], key=_get_key_rank)}
    lines = [
        "# Spec reference",
        "",
        "Every key of [the language](spec.md). Any key may be `null`, which restores its default.",
    ]
    lines += [
        "This page is the output of `python -m blockspec.spec.schema`.",
        "",
        "## Top level",
        "",
        *format_table(top_level),
    ]
    section_index = 0
    while section_index < len(sections):  # formatting a table may add sections
        name, section = list(sections.items())[section_index]
        mapping, *short_forms = section.get("anyOf", [section])
        lines += ["", f"## {name}", "", section["description"], ""]
        lines += [f"Short form: {'; '.join(map(format_values, short_forms))}.", ""] if short_forms else []
        lines += format_table(mapping["properties"])
        section_index += 1
    return "\n".join(lines) + "\n"


def _get_key_rank(name: str) -> int:
    name = "description" if name == "extends" else name
    return KEY_ORDER.index(name if name in KEY_ORDER else "ffn")


if __name__ == "__main__":
    print(render_reference_page(), end="")
