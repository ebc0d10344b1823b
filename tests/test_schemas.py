import copy
import json
from typing import Literal

import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agent_rl.chat.compact import Compact
from agent_rl.chat.xml_calls import Xml
from agent_rl.config import DecisionConfig
from agent_rl.data.logs import arrow
from agent_rl.methods.decisions.menu import Menu
from agent_rl.schemas import plain_tool

TEXT, NUMBER, NULL = {"type": "string"}, {"type": "integer"}, {"type": "null"}


def tool(parameters):
    return {"type": "function", "function": {"name": "f", "parameters": parameters}}


def fields(**properties):
    return {"type": "object", "properties": properties}


@pytest.mark.parametrize(
    "schema",
    [
        {},
        {"required": [], "properties": {"b": {"description": "B.", **TEXT}, "a": True}, "type": "object"},
        fields(a={"anyOf": [TEXT, NULL], "default": None}, b={"const": None}, c={"enum": ["x", None]}),
        fields(a={"type": ["string", "null"], "default": None}, b={"default": {"$ref": "x", "y": None}}),
        fields(required=TEXT, definitions=TEXT, allOf=TEXT, type=TEXT, **{"$ref": TEXT}),
    ],
)
def test_a_plain_schema_comes_back_as_it_was(schema):
    assert json.dumps(plain_tool(tool(schema))) == json.dumps(tool(schema))


@pytest.mark.parametrize(
    ("schema", "plain"),
    [
        (json.dumps(fields(a=TEXT)), fields(a=TEXT)),
        ({"type": TEXT, "b": None}, fields(type=TEXT)),
        (
            fields(a={"$ref": "#/definitions/a~1b%20c", "description": "Mine."})
            | {"definitions": {"a/b c": TEXT | {"description": "Theirs."}}},
            fields(a=TEXT | {"description": "Mine."}),
        ),
        (fields(a=TEXT, b={"$ref": "#/properties/a"}), fields(a=TEXT, b=TEXT)),
        (fields(a={"$defs": {"N": NUMBER}, "items": {"$ref": "#/$defs/N"}}), fields(a={"items": NUMBER})),
        (fields(next={"$ref": "#"}), fields(next={"type": "object"})),
        (
            {"allOf": [fields(a=TEXT) | {"required": ["a"]}, fields(a={"maxLength": 2}, b=NUMBER)]}
            | {"required": ["b"]},
            fields(a=TEXT | {"maxLength": 2}, b=NUMBER) | {"required": ["a", "b"]},
        ),
        (
            fields(a={"allOf": [{"enum": [1, 2], "minimum": 1}, {"enum": [2, 3], "minimum": 2}]}),
            fields(a={"enum": [2], "minimum": 1, "allOf": [{"minimum": 2}]}),
        ),
        (
            fields(a=fields(b=TEXT | {"required": True}, c=TEXT | {"required": False}) | {"required": True})
            | {"required": True},
            fields(a=fields(b=TEXT, c=TEXT) | {"required": ["b"]}) | {"required": ["a"]},
        ),
        (
            fields(a=TEXT | dict.fromkeys(["enum", "items", "$ref", "default", "const"]), b=None)
            | {"required": None, "$defs": None},
            fields(a=TEXT),
        ),
        (
            fields(a={"$ref": "#/$defs/A", "const": None, "default": None})
            | {"$defs": {"A": {"const": "x", "default": "x"}}},
            fields(a={"const": "x", "default": "x"}),
        ),
    ],
)
def test_a_schema_means_what_its_writer_meant(schema, plain):
    before = copy.deepcopy(schema)
    assert plain_tool(tool(schema)) == tool(plain)
    assert schema == before


@pytest.mark.parametrize("key", ["parameters", "input_schema", "inputSchema"])
def test_a_function_may_stand_alone(key):
    assert plain_tool(json.dumps({"name": "f", key: fields(a=TEXT), "strict": None})) == tool(fields(a=TEXT))


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    kittens: list["Cat"] = []


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]


class Visit(pydantic.BaseModel):
    pet: Cat | Dog = pydantic.Field(discriminator="kind")
    place: tuple[float, str] | None = None


def test_a_pydantic_model_is_listed_in_full():
    plain = plain_tool(tool(Visit.model_json_schema()))
    assert "$" not in json.dumps(plain)
    assert Compact([plain]).listing() == (
        'Tools:\nf(pet: {kind: "cat", kittens?: [dict]}|{kind: "dog"}, place?: [float, str]|null)'
    )


DOUBLING = {str(n): fields(**dict.fromkeys("ab", {"$ref": f"#/$defs/{n + 1}"})) for n in range(40)}


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"$ref": "#/$defs/0", "$defs": DOUBLING | {"40": TEXT}}, "more than 20,000 parts"),
    ],
)
def test_what_cannot_be_read_is_refused_by_name(schema, cause):
    with pytest.raises(ValueError, match=f"the tool 'f' cannot be read: .*{cause}"):
        plain_tool(tool(schema))


@pytest.mark.parametrize(
    ("schema", "listed"),
    [
        (fields(a={"$ref": "#/components/schemas/P", "description": "P."}), "a?: any (P.)"),
        (fields(a={"$ref": "other.json#/a"}) | {"$defs": {"a": TEXT}}, "a?: any"),
        (fields(a=TEXT) | {"required": "a"}, "a"),
        ("{cut", ""),
        (7, ""),
        (fields(a={"type": ["string", None]}, b={"type": 5}), "a?: str|None, b?: 5"),
        (fields(a={"allOf": TEXT}, b=TEXT | {"properties": ["x"]}), "a?: any, b?"),
    ],
)
def test_what_cannot_be_understood_stays_as_it_was_written(schema, listed):
    plain = plain_tool(tool(schema))
    assert json.dumps(plain) == json.dumps(tool(schema))
    assert Compact([plain]).listing() == f"Tools:\nf({listed})"


def test_a_dangling_reference_is_named_once_for_each_tool(caplog):
    for name in ("first", "first", "second"):
        plain_tool({"name": name, "parameters": fields(a={"$ref": "#/lost"}, b={"$ref": "#/lost"})})
    first, second = caplog.messages
    assert "'#/lost' of the tool 'first'" in first and "'second'" in second


KEYS = [
    "type",
    "properties",
    "required",
    "items",
    "allOf",
    "anyOf",
    "enum",
    "const",
    "default",
    "description",
    "$ref",
    "$defs",
    "a",
]
JUNK = st.recursive(
    st.sampled_from([None, True, 1, "a", "array", "object", "#", "#/$defs/a", "#/properties"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYS), inner, max_size=3),
    max_leaves=8,
)


@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(JUNK)
def test_any_schema_can_be_listed_called_and_asked_about(schema):
    call = "<function=f><parameter=a>1</parameter></function>"
    for parameters in (
        schema,
        fields(a=schema),
        fields(a=TEXT) | (schema if isinstance(schema, dict) else {}),
    ):
        tools = [plain_tool(plain_tool(tool(parameters)))]
        assert Compact(tools).listing().startswith("Tools:\nf(")
        assert Xml(tools).parse(call)[1][0].arguments["a"] in (1, "1")
        menu = Menu([], tools, DecisionConfig())
        assert all(menu.argument("f", name, {}).values for name in menu.parameters("f"))
        assert "a" in arrow.arguments({"a": {"a": None}}, tools[0]["function"].get("parameters"), True)
