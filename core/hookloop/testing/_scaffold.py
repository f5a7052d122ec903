"""Writing a new plugin's package from the templates."""

import importlib.util
import keyword
import re
import tempfile
from importlib import resources
from pathlib import Path
from string import Template

from .._base.errors import EngineError
from .._plugins import registry

_FILES = {
    "pyproject.toml.in": "pyproject.toml",
    "README.md.in": "README.md",
    "plugin.py.in": "$package/__init__.py",
    "test.py.in": "tests/test_$package.py",
}
_IMPORTED = {"ClassVar", "Engine", "Recipe", "Run", "Step", "ValueError"}  # the templates use these names


def write(given: str) -> tuple[str, Path]:
    """Make hookloop-NAME/ in the working directory. Returns the plugin's name and that folder."""
    name = re.sub(r"(?i)^hookloop[-_]", "", given)
    # The name is also a file name, a TOML key and the NAME of `--set NAME.option=`.
    if len(name) > 64 or not re.fullmatch(r"[A-Za-z0-9]+([-_][A-Za-z0-9]+)*", name):
        raise EngineError(
            f"{given!r} cannot name a plugin: use up to 64 ASCII letters and digits, with single - or _ "
            "between them, as in grad-spy. The package is written into the working directory"
        )
    package = f"hookloop_{_canonical(name)}"
    folder = Path(f"hookloop-{name}")
    if folder.exists() or folder.is_symlink():
        raise EngineError(f"{folder} already exists; choose another name, or move it away")
    _require_free(name, package)
    values = {"name": name, "package": package, "cls": _class_name(name)}
    try:
        # Half a package under the real name would make the next attempt be refused.
        with tempfile.TemporaryDirectory(".tmp", f".{folder}.", ".") as scratch:
            _fill(Path(scratch, folder), values)
            Path(scratch, folder).rename(folder)
    except OSError as error:
        raise EngineError(f"cannot write {folder}: {error.strerror}") from None
    return name, folder


def _fill(folder: Path, values: dict[str, str]) -> None:
    for source, target in _FILES.items():
        text = (resources.files(__package__) / "template" / source).read_text(encoding="utf-8")
        path = folder / Template(target).substitute(values)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(Template(text).substitute(values), encoding="utf-8")
    (folder / values["package"] / "py.typed").touch()


def _canonical(name: str) -> str:
    """The form in which pip compares the names of packages."""
    return name.lower().replace("-", "_")


def _require_free(name: str, package: str) -> None:
    if _canonical(name) == "checkpoints":
        raise EngineError("`--set checkpoints.KEY=` belongs to the checkpoints; choose another name")
    for other, points in registry.installed().items():
        if _canonical(other) == _canonical(name):
            raise EngineError(
                f"a plugin {other!r} is already installed ({points[0].value}); choose another name"
            )
    if importlib.util.find_spec(package):
        raise EngineError(f"a package {package} is already installed; choose another name")


def _class_name(name: str) -> str:
    joined = "".join(word[0].upper() + word[1:] for word in re.split("[-_]", name))
    if joined[0].isdigit():
        return f"Plugin{joined}"
    return f"{joined}Plugin" if keyword.iskeyword(joined) or joined in _IMPORTED else joined
