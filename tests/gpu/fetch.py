"""Downloads what `./check gpu` needs on a machine with no network: `fetch.py FOLDER [PYTHON-VERSION]`."""

import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

from llmgw.control.trainer_python import ACCELERATE, PEFT
from tests.support.tools import ROOT


def download(folder, *arguments):
    pip = [sys.executable, "-m", "pip", "download", "--quiet", "--only-binary", ":all:", "--dest", folder]
    subprocess.run([*pip, *arguments], check=True)


if __name__ == "__main__":
    folder, version = Path(sys.argv[1]), [f"--python-version={wanted}" for wanted in sys.argv[2:3]]
    for wheel in folder.glob("*.whl"):
        wheel.unlink()
    shutil.rmtree(folder / "index", ignore_errors=True)
    download(
        folder, *version, "pytest", *tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    )
    for package in PEFT, ACCELERATE:  # a node fetches these for the built-in trainer, so they are laid out as an index
        download(folder / "index" / package["project"], "--no-deps", "==".join(package["file"].split("-")[:2]))
    print(f"Copy this checkout with {folder} to the machine, and run `./check gpu` there.")
