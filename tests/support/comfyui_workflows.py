"""Reading the node pack's saved workflows as ComfyUI's page does."""

import json

from support import ROOT

WORKFLOWS = sorted((ROOT / "comfyui" / "example_workflows").glob("*.json"))
_WIDGETS = ("INT", "FLOAT", "STRING", "BOOLEAN", "COMBO")


def saved_nodes(path):
    return json.loads(path.read_text())["nodes"]


def widgets_of(node, input_types):
    """A saved node's values by name. The file has only their order."""
    values, widgets = iter(node["widgets_values"]), {}
    for name, (kind, *details) in (
        input_types["required"] | input_types.get("optional", {})
    ).items():
        if isinstance(kind, list) or kind in _WIDGETS:
            widgets[name] = next(values)
            if details and details[0].get("control_after_generate"):
                next(values)
    assert not [*values], node
    return widgets


def prompt_of(path, object_info):
    """What the page sends to the server."""
    links = {link[0]: [str(link[1]), link[2]] for link in json.loads(path.read_text())["links"]}
    return {
        str(node["id"]): {
            "class_type": node["type"],
            "inputs": widgets_of(node, object_info[node["type"]]["input"])
            | {each["name"]: links[each["link"]] for each in node["inputs"]},
        }
        for node in saved_nodes(path)
    }
