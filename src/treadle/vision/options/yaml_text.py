"""Reads YAML as people type it."""

import re

import yaml


class Loader(yaml.SafeLoader):
    """Reads `1e-4` as a number, as YAML 1.2 does. Keeps `010`, `1_2`, `1:30` and dates as the strings typed."""

    def _number(self, node: yaml.ScalarNode) -> object:
        if re.match(r"[-+]?0\d+$|.*[:_]", node.value):
            return node.value
        return self.construct_yaml_int(node) if node.tag.endswith("int") else self.construct_yaml_float(node)


Loader.add_constructor("tag:yaml.org,2002:int", Loader._number)
Loader.add_constructor("tag:yaml.org,2002:float", Loader._number)
Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)
Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?\d+\.?\d*[eE][-+]?\d+$"), list("-+0123456789")
)


def parse(text: str, *, as_strings: bool = False) -> object:
    """Return a flag's value, or None if it is not YAML."""
    try:
        return yaml.load(text, yaml.BaseLoader if as_strings else Loader)
    except (yaml.YAMLError, RecursionError, ValueError):
        return None
