"""The default consumer's template, and the settings that the construct passes to the relay and to replay."""

import json
import re

from .snapshot_files import assert_matches_snapshot

SNAPSHOT_CONSUMERS = ("EveryChange", "LatestState", "ByItem", "NoRelay", "Customized")


def render_intrinsics(value):
    """Return a template's string `value`, with `<Name>` or `<Name.Attribute>` for each reference."""
    match value:
        case {"Fn::Join": [separator, parts]}:
            return separator.join(map(render_intrinsics, parts))
        case {"Ref": name}:
            return f"<{name}>"
        case {"Fn::GetAtt": [name, attribute]}:
            return f"<{name}.{attribute}>"
    return value


def test_the_default_template_matches_its_snapshot(default_consumer_template):
    text = re.sub(r"\b[0-9a-f]{64}\b", "<asset hash>", json.dumps(default_consumer_template))
    assert_matches_snapshot("default_template", json.loads(text))


def test_the_settings_variables_match_their_snapshot(template):
    settings = {
        f"{logical_id} {name}": json.loads(render_intrinsics(value))
        for logical_id, resource in template["Resources"].items()
        for name, value in resource.get("Properties", {}).get("Environment", {}).get("Variables", {}).items()
        if name.startswith("RESILIENT_STREAM") and logical_id.startswith(SNAPSHOT_CONSUMERS)
    }
    assert_matches_snapshot("settings", settings)
