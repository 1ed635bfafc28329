"""Reads dataclasses from the dicts that users store, which a later release may have written."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any


def known_fields(dataclass: Any, stored: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the items that are fields of the dataclass. Those that only a later release knows are left out."""
    return {field.name: stored[field.name] for field in fields(dataclass) if field.name in stored}
