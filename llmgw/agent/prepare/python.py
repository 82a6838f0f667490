"""Python environments: conda-forge's Python, and in it what pip installs."""

from __future__ import annotations

import os
import re
import shutil
from pathlib import Path
from typing import Any

from llmgw.agent import cache
from llmgw.agent.prepare import conda
from llmgw.agent.prepare.context import Context
from llmgw.agent.records import Json
from llmgw.protocol.errors import ErrorKind

# pip cannot say beforehand how much it will write. This keeps it from starting on a disk that is nearly full.
_DISK_BYTES = 2 * 2**30


def environment(
    context: Context,
    title: str,
    specs: list[str],
    packages: list[str] | None = None,
    requirements: list[Any] | None = None,
    constraints: list[str] | None = None,
    plugins: dict[str, Any] | None = None,
    plugin_env: dict[str, Any] | None = None,
) -> Path:
    """`requirements` are arguments that resolve to requirements files. Missing files are skipped.

    `plugins` are folders, by their place in the environment. They are copied there, since installing them writes there.
    """
    files = [path for path in map(context.resolve, requirements or ()) if os.path.exists(path)]
    sources = {name: context.resolve(folder) for name, folder in (plugins or {}).items()}
    entry = context.engines / cache.entry_name(title, specs, packages, files, constraints, *filter(None, [sources]))

    def build() -> Json:
        cache.require_disk(entry, _DISK_BYTES, f"installing {title}")
        manifest = conda.install(context, title, specs, entry)
        context.announce(f"installing {title} with pip")
        (entry / "constraints.txt").write_text("\n".join(constraints or ()))
        (entry / "tmp").mkdir()  # gigabytes of wheels would not fit in a /tmp that is in memory
        installer = _Installer(context, entry)
        copies = [
            _Plugin(Path(shutil.copytree(source, entry / name, symlinks=True))) for name, source in sources.items()
        ]
        every_file = [*files, *(plugin.published for plugin in copies)]
        installer.pip([*(packages or ()), *(arg for file in every_file for arg in ("-r", file))])
        for plugin in copies:
            context.announce(f"installing {plugin.folder.name}")
            installer.set_up(plugin, {name: context.resolve(value) for name, value in (plugin_env or {}).items()})
        shutil.rmtree(entry / "tmp")
        return manifest

    return context.install(entry, build)


class _Plugin:
    """Its requirements may name folders of its own, which can be built only once the rest is installed."""

    def __init__(self, folder: Path) -> None:
        self.folder, listed = folder, folder / "requirements.txt"
        lines = listed.read_text("utf-8-sig", "replace").splitlines() if listed.is_file() else []
        paths = {line: re.sub(r"^\s*(-e\s+)?|\s+#.*|\s+$", "", line) for line in lines}
        self.own = [path for path in paths.values() if path == "." or ("/" in path and os.path.exists(folder / path))]
        self.published = str(folder / ".llmgw-requirements.txt")  # here, where any that it includes are
        Path(self.published).write_text("\n".join(line for line in lines if paths[line] not in self.own), "utf-8")


class _Installer:
    def __init__(self, context: Context, prefix: Path) -> None:
        self._context, self._prefix = context, prefix
        self._env = {**os.environ, "TMPDIR": str(prefix / "tmp"), "PIP_ROOT_USER_ACTION": "ignore", "PIP_USER": "0"}
        self._env["PATH"] = f"{prefix}/bin:{os.environ.get('PATH', os.defpath)}"

    def _python(self, *args: str, cwd: Path | None = None, env: dict[str, str] | None = None) -> None:
        argv = [str(self._prefix / "bin/python"), *args]
        self._context.run(argv, ErrorKind.DOWNLOAD, env={**self._env, **(env or {})}, cwd=cwd)

    def pip(self, wanted: list[str], cwd: Path | None = None) -> None:
        options = "--no-cache-dir", "--no-input", "--progress-bar=off", "-c", str(self._prefix / "constraints.txt")
        if wanted:
            self._python("-I", "-m", "pip", "install", *options, *wanted, cwd=cwd)

    def set_up(self, plugin: _Plugin, env: dict[str, str]) -> None:
        for path in plugin.own:
            # A bare setup.py cannot say what its build needs, and usually imports torch.
            is_bare = not (plugin.folder / path / "pyproject.toml").exists()
            self.pip(["setuptools", "wheel"] * is_bare)
            self.pip([*["--no-build-isolation"] * is_bare, path], plugin.folder)
        if (plugin.folder / "install.py").is_file():
            constraints = (self._prefix / "constraints.txt").as_uri()
            self._python("-s", "install.py", cwd=plugin.folder, env={**env, "PIP_CONSTRAINT": constraints})
