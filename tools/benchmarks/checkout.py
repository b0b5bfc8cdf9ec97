"""Import Scalify from this checkout where it is not installed."""

import atexit
import importlib.metadata
import shutil
import sys
import tempfile
import tomllib
from pathlib import Path

_PACKAGES = Path(__file__).parents[2] / "packages"


def use() -> None:
    """Put the packages that are not installed on the path, with the entry points through which core finds them."""
    installed = {distribution.name for distribution in importlib.metadata.distributions()}
    folder = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, folder)
    sys.path.append(str(folder))
    for path in sorted(_PACKAGES.glob("*/pyproject.toml")):
        project = tomllib.loads(path.read_text(encoding="utf-8"))["project"]
        name, version = project["name"], project["version"]
        if name not in installed:
            points = project.get("entry-points", {}).get("scalify", {})
            info = folder / f"{name.replace('-', '_')}-{version}.dist-info"
            info.mkdir()
            (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
            (info / "entry_points.txt").write_text("\n".join(["[scalify]", *map(" = ".join, points.items())]))
            sys.path.append(str(path.parent / "src"))
