"""Small libraries, installed as pip would leave them."""

import zipfile
from pathlib import Path


def _files(name, version, files, requires, tag):
    metadata = f"{name.replace('-', '_')}-{version}.dist-info"
    files = {f"{name.replace('-', '_')}/__init__.py": f"VERSION = {version!r}\n"} if files is None else dict(files)
    headers = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    files[f"{metadata}/METADATA"] = "\n".join([*headers, *(f"Requires-Dist: {each}" for each in requires), "", "Text."])
    files[f"{metadata}/WHEEL"] = f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n"
    files[f"{metadata}/RECORD"] = "".join(f"{file},,\n" for file in [*files, f"{metadata}/RECORD"])
    return files


def write(folder, files):
    for name, content in files.items():
        path = Path(folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return Path(folder)


def install(site, name, version="1.0", *, files=None, requires=(), tag="py3-none-any"):
    """Without `files` it is a package of its name, which has VERSION."""
    return write(site, _files(name, version, files, requires, tag))


def wheel(folder, name, version="1.0", *, files=None, requires=()):
    path = Path(folder, f"{name}-{version}-py3-none-any.whl")
    with zipfile.ZipFile(path, "w") as archive:
        for file, content in _files(name, version, files, requires, "py3-none-any").items():
            archive.writestr(file, content)
    return path
