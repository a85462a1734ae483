"""Parse YAML params: scalars remain strings, keys must be unique, and alias expansion is bounded."""

from typing import Any

import yaml

from kitaru_jev.errors import InputError

_MAX_ALIAS_EXPANSION_BYTES = 1_000_000
# Added to the size of every node, so that aliases of empty values count too.
_NODE_OVERHEAD_BYTES = 10


def parse_yaml(text: str) -> Any:
    try:
        return yaml.load(text, _ParamsLoader)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        message = f"line {mark.line + 1}, column {mark.column + 1}: {error.problem}." if mark else str(error)
        raise InputError(message) from None
    except yaml.YAMLError as error:
        raise InputError(f"not valid YAML: {error}") from None


class _ParamsLoader(yaml.SafeLoader):
    def construct_document(self, node: yaml.Node) -> Any:
        self._sizes: dict[yaml.Node, int | None] = {}
        self._alias_expansion_bytes = 0
        self._validate_node(node)
        return super().construct_document(node)

    def _validate_node(self, node: yaml.Node) -> int:
        """Return the size of `node` with aliases expanded. Each node is traversed once, before any merge copies it."""
        if node in self._sizes:
            if (size := self._sizes[node]) is None:
                raise _make_error("this anchor contains an alias of itself. Remove the alias", node)
            self._alias_expansion_bytes += size
            if self._alias_expansion_bytes > _MAX_ALIAS_EXPANSION_BYTES:
                raise _make_error("the aliases of this anchor expand to more than 1 MB. Use fewer aliases", node)
            return size
        self._sizes[node] = None
        if isinstance(node, yaml.MappingNode):
            _reject_duplicate_keys(node)
            size = sum(self._validate_node(child) for pair in node.value for child in pair)
        else:
            size = len(node.value) if isinstance(node, yaml.ScalarNode) else sum(map(self._validate_node, node.value))
        self._sizes[node] = _NODE_OVERHEAD_BYTES + size
        return _NODE_OVERHEAD_BYTES + size


# Load scalars as strings, so that labels such as `no`, `007` and `2026-01-05` are not coerced.
for _tag in ("bool", "int", "float", "timestamp", "value"):
    _ParamsLoader.add_constructor(f"tag:yaml.org,2002:{_tag}", _ParamsLoader.yaml_constructors["tag:yaml.org,2002:str"])


def _reject_duplicate_keys(node: yaml.MappingNode) -> None:
    line_numbers: dict[str, int] = {}
    for key, _ in node.value:
        if isinstance(key, yaml.ScalarNode):
            if first_line := line_numbers.get(key.value):
                raise _make_error(f"duplicate key {key.value!r}, first on line {first_line}. Rename or remove one", key)
            line_numbers[key.value] = key.start_mark.line + 1


def _make_error(problem: str, node: yaml.Node) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)
