"""A stand-in for llama-server and vLLM that misbehaves to order, by STANDIN_* variables."""

import json
import os
import signal
import subprocess
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

BEGAN, ADAPTERS = time.time(), set()


def order(name, default=""):
    return os.environ.get(f"STANDIN_{name}", default)


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def answer(self, status, body):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def do_GET(self):
        if self.path == "/health":
            loading = time.time() < BEGAN + float(order("LOADS", "0")) or (
                order("GATE") and not Path(order("GATE")).exists()
            )
            return self.answer(503 if loading else 200, {})
        if self.path.startswith("/say/"):
            print(self.path[5:], flush=True)
        own = {"argv": sys.argv[1:], "env": dict(os.environ), "uid": os.getuid(), "workers": WORKERS, "began": BEGAN}
        return self.answer(200, own | {"adapters": sorted(ADAPTERS)})

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path.endswith("_lora_adapter"):
            loads = "lora_path" in request
            if loads and not Path(request["lora_path"], "adapter_model.safetensors").exists():
                return self.answer(404, {"error": "no weights"})
            (ADAPTERS.add if loads else ADAPTERS.remove)(request["lora_name"])
            return self.answer(200, {})
        if ":" in request["model"] and request["model"] not in ADAPTERS:
            return self.answer(404, {"error": "no such model"})
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        for word in request["messages"][-1]["content"].split():
            event = {"choices": [{"delta": {"content": f"{word} "}}]}
            self.wfile.write(f"data: {json.dumps(event)}\n\n".encode())
            while word == "wait" and not Path(order("RESUME")).exists():
                time.sleep(0.02)
        self.wfile.write(b"data: [DONE]\n\n")
        return None


print("the stand-in is starting", order("PRINTS") and os.environ[order("PRINTS")], flush=True)
if order("EXITS") and order("ONLY_WITH", sys.argv[1]) in sys.argv:
    print("out of memory, says the stand-in", file=sys.stderr)
    sys.exit(int(order("EXITS")))
if order("HOLDS"):
    held = "".join(f"{uuid} {order('HOLDS')}\n" for uuid in os.environ["CUDA_VISIBLE_DEVICES"].split(","))
    Path(os.environ["STANDIN_NVML"], "processes", str(os.getpid())).write_text(held)
if order("IGNORES_TERM"):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
# Workers as hard to find as any: in a session of their own, with an empty environment, deaf to SIGTERM.
DEAF = ["/bin/sh", "-c", "trap '' TERM; while :; do sleep 1; done"]
WORKERS = [subprocess.Popen(DEAF, env={}, start_new_session=True).pid for _ in range(int(order("WORKERS", "0")))]
if "--headless" in sys.argv:
    signal.pause()
ThreadingHTTPServer.request_queue_size = 128
ThreadingHTTPServer(("127.0.0.1", int(sys.argv[sys.argv.index("--port") + 1])), Handler).serve_forever()
