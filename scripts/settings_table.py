"""Prints the table of docs/settings.md."""

from zoo_cluster.wire.settings import DEFINITIONS


def default_cell(default: object) -> str:
    if default in (None, {}, ()):
        return ""
    if isinstance(default, tuple):
        default = ", ".join(default)
    return f"`{default}`"


print("| Setting | Default | Live | Meaning |")
print("|---|---|---|---|")
for name, definition in DEFINITIONS.items():
    live = "yes" if definition["live"] else ""
    print(f"| `{name}` | {default_cell(definition['default'])} | {live} | {definition['about']} |")
