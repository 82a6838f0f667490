# A stand-in for systemctl, which reads the real units and their drop-ins. Its first line becomes the shebang.

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

verb, unit = sys.argv[1], sys.argv[-1]
pidfile = Path(f"/run/{unit}.group")


def stop():
    with suppress(OSError):
        group = int(pidfile.read_text())
        pidfile.unlink()
        while True:
            os.killpg(group, signal.SIGTERM)
            time.sleep(0.3)


def start():
    files = Path("/lib/systemd/system", unit), Path(f"/etc/systemd/system/{unit}.d/llmgw.conf")
    settings = dict(line.split("=", 1) for file in files for line in file.read_text().splitlines() if "=" in line)
    user, command = settings.get("User", "root"), f"{settings.get('ExecStartPre', ':')} && {settings['ExecStart']}"
    if "RuntimeDirectory" in settings:
        subprocess.run(["install", "-d", "-o", user, f"/run/{settings['RuntimeDirectory']}"], check=True)
    script = f"{command} -F" if settings["Type"] == "forking" else f"while :; do {command}; sleep 1; done"
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    child = subprocess.Popen(["sh", "-c", script], user=user, group=user, start_new_session=True, **streams)
    pidfile.write_text(str(child.pid))


if verb in ("restart", "disable"):
    stop()
if verb in ("restart", "start") and not pidfile.exists():
    start()
