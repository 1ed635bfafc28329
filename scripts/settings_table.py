"""Print the table of docs/settings.md."""

from zoo_cluster.model.settings import DEFINITIONS

print("| Setting | Default | Live | Meaning |\n|---|---|---|---|")
for name, definition in DEFINITIONS.items():
    default = definition["default"]
    shown = "" if default in (None, {}) else f"`{', '.join(default) if isinstance(default, tuple) else default}`"
    print(f"| `{name}` | {shown} | {'yes' if definition['live'] else ''} | {definition['about']} |")
