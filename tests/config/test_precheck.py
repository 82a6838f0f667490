import copy
import random

import pytest
from jsonschema import Draft7Validator

from llmgw.config.precheck import KNOWN_KEYWORDS, precheck
from llmgw.config.schema import FOLDER, schema
from llmgw.model.codec import encode
from tests.support.offline import T4, Site

NAMES = sorted(path.name.partition(".")[0] for path in FOLDER.glob("*.schema.json"))
ODD_VALUES = [None, True, -1, 0, 1, 2.0, 0.5, 10**20, "", "a", "a b\n", "5m", "stop", [], [0, 0], ["a"], {}, {"a b": 1}]


def rules_in(rule):
    if isinstance(rule, dict):
        yield rule
        children = [*rule.get("properties", {}).values(), *rule.get("patternProperties", {}).values()]
        children += [*rule.get("allOf", ()), *rule.get("anyOf", ())]
        children += [rule.get(key) for key in ("items", "additionalProperties", "propertyNames", "if", "then")]
        for child in children:
            yield from rules_in(child)


def containers_in(value):
    if isinstance(value, dict | list):
        yield value
        for child in value.values() if isinstance(value, dict) else value:
            yield from containers_in(child)


@pytest.mark.parametrize("name", NAMES)
def test_every_rule_is_known_and_accepts_no_value_that_jsonschema_refuses(name):
    for rule in rules_in(schema(name)):
        assert rule.keys() <= KNOWN_KEYWORDS
        conforms, validator = precheck(rule), Draft7Validator(rule)
        assert [value for value in ODD_VALUES if conforms(value) and not validator.is_valid(value)] == []


def test_a_keyword_that_it_does_not_know_is_left_to_jsonschema():
    assert not precheck({"type": "integer", "multipleOf": 2})(4)


@pytest.mark.parametrize("name", ["cluster", "model", "snapshot", "plan"])
def test_it_accepts_a_sound_document_and_no_damaged_one_that_jsonschema_refuses(tmp_path, name):
    site = Site(tmp_path).node("a", T4, T4, labels={"room": "x"}).model("m", 2, env={"A": "b"})
    made = site.apply().made
    documents = {"cluster": site.cluster, "model": site.models["m"], "snapshot": encode(site.snapshot)}
    sound = (documents | {"plan": encode(made)})[name]
    rng, conforms, validator = random.Random(0), precheck(schema(name)), Draft7Validator(schema(name))
    assert conforms(sound)
    for _ in range(300):
        damaged = copy.deepcopy(sound)
        part = rng.choice([part for part in containers_in(damaged) if part])
        key = rng.choice([*part, "x-a", "other"]) if isinstance(part, dict) else rng.randrange(len(part))
        part[key] = rng.choice(ODD_VALUES)
        if rng.random() < 0.2:
            del part[key]
        assert not conforms(damaged) or validator.is_valid(damaged), damaged
