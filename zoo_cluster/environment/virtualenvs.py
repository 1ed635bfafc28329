"""Makes the virtualenv of a runtime_env with `pip` or `uv`, in the process of Ray's runtime-env agent.

Ray would copy the executor's whole venv, or else needs the library `virtualenv`, and neither result has what comes from
the driver. Ours is an empty venv from the standard library, in which a `.pth` file adds what the node has. So pip finds
the same libraries installed as on the driver, and what it installs comes before them.
"""

import importlib.util
import sys
import sysconfig
from pathlib import Path
from types import ModuleType

from ..node.ray import patches
from . import libraries

AGENT_MODULE = "runtime_env_agent"
_ARCHIVE = __file__.rpartition("/zoo_cluster/")[0]


def replace_rays(node_dir: str) -> None:
    if not patches.VIRTUALENVS.available():
        return
    import asyncio

    async def create(path: str, *_: object, **__: object) -> None:
        await asyncio.to_thread(_create, f"{path}/virtualenv", node_dir)

    virtualenv_utils = sys.modules["ray._private.runtime_env.virtualenv_utils"]
    virtualenv_utils.create_or_get_virtualenv = create  # type: ignore[attr-defined]
    sys.modules["virtualenv"] = ModuleType("virtualenv")  # Ray imports it only to see that it is there


def _create(folder: str, node_dir: str) -> None:
    import venv

    venv.create(folder, symlinks=True, with_pip=importlib.util.find_spec("pip") is None)
    own = [each for each in libraries.own_folders() if "thirdparty_files" not in each]
    steps = [
        "import site, sys",
        f"sys.path.append({_ARCHIVE!a})",
        *(f"site.addsitedir({each!a})" for each in own),
        "from zoo_cluster.environment.startup import enter_node",
        f"enter_node({node_dir!a}, in_our_virtualenv=True)",
    ]
    site = sysconfig.get_path("purelib", "posix_prefix", {"base": folder, "platbase": folder})
    # A venv's .pth files are read twice.
    once = f"import sys; 'zoo_cluster.environment.startup' in sys.modules or exec({'; '.join(steps)!a})\n"
    Path(site, "zoo_cluster.pth").write_text(once)
