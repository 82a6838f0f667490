"""The first thing a node runs. It arrives as text on stdin, fetches the agent unless that is there, and starts it.

It uses only syntax that any Python 3 can parse, so that an old Python gives a clear error instead of a SyntaxError.
"""

import hashlib
import json
import os
import sys


def send(message: object) -> None:
    sys.stdout.write("\n@llmgw " + json.dumps(message) + "\n")
    sys.stdout.flush()


def digest_of(files: "dict[str, bytes]") -> str:
    hasher = hashlib.sha256()
    for name in sorted(files):
        hasher.update((name + "\0" + str(len(files[name])) + "\0").encode() + files[name])
    return hasher.hexdigest()[:16]


def is_whole(folder: str, names: "list[str]") -> bool:
    """A power cut can leave files empty."""
    files = {}
    try:
        for name in names:
            with open(os.path.join(folder, name), "rb") as file:
                files[name] = file.read()
    except OSError:
        return False
    return digest_of(files) == os.path.basename(folder)


def unpack(folder: str) -> None:
    import base64
    import io
    import shutil
    import tempfile
    import zipfile

    send({"boot": "send"})
    archive = zipfile.ZipFile(io.BytesIO(base64.b64decode(sys.stdin.buffer.readline())))
    os.makedirs(os.path.dirname(folder), exist_ok=True)
    staging = tempfile.mkdtemp(dir=os.path.dirname(folder), prefix=".")
    try:
        archive.extractall(staging)
        # File by file, since supervisors, and machines with the same home, may be running from this folder.
        for name in archive.namelist():
            os.makedirs(os.path.dirname(os.path.join(folder, name)), exist_ok=True)
            os.replace(os.path.join(staging, name), os.path.join(folder, name))
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def boot() -> None:
    hello = json.loads(sys.stdin.buffer.readline().decode())
    if sys.version_info[:2] < tuple(hello["python"]) or sys.platform != "linux":
        found = sys.executable + " is Python " + sys.version.split()[0] + " on " + sys.platform
        send({"boot": "refused", "message": "a node needs Linux and Python 3.9 or later, and " + found})
        return
    os.umask(0o022)
    workdir = os.path.abspath(os.path.expanduser(hello["workdir"]))
    folder = os.path.join(workdir, "agent", hello["digest"])
    try:
        if not is_whole(folder, hello["files"]):
            unpack(folder)
    except OSError as error:
        send({"boot": "refused", "message": "the workdir " + workdir + " cannot be written: " + str(error.strerror)})
        return
    sys.path.insert(0, folder)
    if hello["program"] == "llmgw-tunnel":
        from llmgw.agent import tunnel

        tunnel.serve()
        return
    if hello["program"] == "llmgw-relay":
        from llmgw.agent.relay import main

        main.serve(workdir, hello["cluster"], hello["offer"])
        return
    from llmgw.agent.server import serve

    serve(workdir, hello["cluster"], hello["node"])


if __name__ == "__main__":
    boot()
