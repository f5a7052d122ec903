"""Throw-away virtual environments that cost almost nothing, because they borrow their libraries."""

import importlib.metadata
import os
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name


def lend(folder, requirements):
    """Links the installed third-party `requirements`, and all that they require, into `folder`."""
    folder.mkdir(exist_ok=True)
    waiting, seen = [Requirement(each) for each in requirements], set()
    while waiting:
        requirement = waiting.pop()
        name = canonicalize_name(requirement.name)
        if name.startswith("hookloop") or (name, *requirement.extras) in seen:
            continue
        seen.add((name, *requirement.extras))
        distribution = importlib.metadata.distribution(name)
        record = distribution.read_text("RECORD").splitlines()
        for top in {line.split(",")[0].split("/")[0] for line in record} - {"..", "__pycache__"}:
            if not (folder / top).is_symlink():
                (folder / top).symlink_to(distribution.locate_file(top))
        for each in map(Requirement, distribution.requires or ()):
            if not each.marker or any(each.marker.evaluate({"extra": x}) for x in {"", *requirement.extras}):
                waiting.append(each)
    return folder


def call(*command, cwd, status=0, **variables):
    """The command's output. It inherits no setting that could lead back to this checkout or to an index."""
    inherited = {key: value for key, value in os.environ.items() if not key.startswith(("PIP_", "GIT_"))}
    inherited |= {"PYTHONPATH": "", "PIP_CONFIG_FILE": os.devnull, "GIT_CONFIG_GLOBAL": os.devnull}
    done = subprocess.run(
        command,
        cwd=cwd,
        env=inherited | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert done.returncode == status, done.stdout
    return done.stdout


class Sandbox:
    """An environment with nothing of ours in it, and no library but those that it was lent."""

    def __init__(self, folder):
        self.folder = folder
        self.prefix = folder / "venv"
        venv.create(self.prefix, symlinks=True)
        self.bin = self.prefix / "bin"
        self.site = Path(sysconfig.get_path("purelib", "venv", {"base": self.prefix}))
        # Outside the prefix, so that pip never changes them.
        (self.site / "lent.pth").write_text(f"{folder / 'lent'}\n", encoding=sys.getfilesystemencoding())
        self.tools = lend(folder / "tools", ["pip", "hatchling", "editables"])

    def lend(self, requirements):
        lend(self.folder / "lent", requirements)

    def pip(self, *arguments, status=0):
        command = [self.bin / "python", "-m", "pip", "--no-cache-dir", "--disable-pip-version-check"]
        return call(*command, *arguments, cwd=self.folder, status=status, PYTHONPATH=str(self.tools))

    def install(self, *what, status=0):
        """Dependencies are resolved, and without an index: what is not lent or named is an error."""
        return self.pip("install", "--no-index", "--no-build-isolation", *what, status=status)

    def python(self, code, status=0):
        return call(self.bin / "python", "-c", code, cwd=self.folder, status=status).strip()

    def engine(self, *arguments, status=0):
        return call(self.bin / "engine", *arguments, cwd=self.folder, status=status)

    def distributions(self):
        """Those that were installed here, by name."""
        return {each.name: each for each in importlib.metadata.distributions(path=[str(self.site)])}

    def files(self):
        found = [*self.site.rglob("*"), *self.bin.iterdir()]
        return {path for path in found if path.is_file() and path.suffix != ".pyc"}
