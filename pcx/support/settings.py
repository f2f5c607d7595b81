"""Checked settings, whose errors name the key, and the YAML files that hold them."""

import difflib
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import yaml
from pydantic import BaseModel, ConfigDict, ValidationError

from pcx.errors import PCXError


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @classmethod
    def checked(cls, values: Mapping[str, Any], section: str = "") -> Self:
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            problems = [cls._describe(problem, section) for problem in error.errors()[:5]]
            raise PCXError(" ".join(problems)) from None

    @classmethod
    def _describe(cls, problem: Any, section: str) -> str:
        parts = [section, *map(str, problem["loc"])]
        key = ".".join(part for part in parts if part)
        if problem["type"] == "missing":
            return f"{key} is missing. Add it."
        if problem["type"] != "extra_forbidden":
            return f"{key}: {problem['msg']}, not {problem['input']!r:.60}."
        known = list(cls.model_fields)
        if close := difflib.get_close_matches(str(problem["loc"][-1]).lower(), known, 1):
            return f"{key} is not a setting. Did you mean {close[0]}?"
        return f"{key} is not a setting. These are: {', '.join(known)}."


class _Loader(yaml.SafeLoader):
    """Builds plain values only. Tuples count as lists, and a repeated key is an error."""

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        keys = Counter(str(key.value) for key, _ in node.value)
        if repeated := [key for key, count in keys.items() if count > 1]:
            raise yaml.YAMLError(f"the key {repeated[0]} occurs twice")
        return super().construct_mapping(node, deep)


_Loader.add_constructor(
    "tag:yaml.org,2002:python/tuple",
    lambda loader, node: loader.construct_sequence(node),  # type: ignore[arg-type]
)


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        values = yaml.load(path.read_bytes(), _Loader)
    except (OSError, yaml.YAMLError, RecursionError) as error:
        raise PCXError(
            f"Cannot read {path}: {' '.join(str(error).split())}\nIt must be plain YAML in UTF-8, "
            "indented with spaces. Put a path with backslashes in single quotes."
        ) from error
    if not isinstance(values, dict):
        raise PCXError(f"{path} must hold keys with their values, as in 'model: ...'.")
    return values
