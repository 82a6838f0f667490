"""A stand-in for llama-server and vLLM that misbehaves to order, by STANDIN_* variables."""

import json
import os
import select
import signal
import subprocess
import sys
import time
from collections import Counter, deque
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

BEGAN, ADAPTERS, SEEN, COUNTS = time.time(), set(), deque(maxlen=1000), Counter()


def order(name, default=""):
    return os.environ.get(f"STANDIN_{name}", default)


class Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm, timeout = "HTTP/1.1", True, 60

    def log_message(self, *_):
        pass

    def answer(self, status, body):
        self.send_response(status)
        self.send_header("Content-Length", str(len(data := json.dumps(body).encode())))
        self.end_headers()
        self.wfile.write(data)

    def do_GET(self):
        if self.path == "/health":
            loading = time.time() < BEGAN + float(order("LOADS", "0")) or (
                order("GATE") and not Path(order("GATE")).exists()
            )
            return self.answer(503 if loading else 200, {})
        if self.path.startswith("/say/"):
            print(self.path[5:], flush=True)
        own = {"argv": sys.argv[1:], "env": dict(os.environ), "uid": os.getuid(), "workers": WORKERS, "began": BEGAN}
        return self.answer(200, own | {"adapters": sorted(ADAPTERS), "seen": list(SEEN), "counts": COUNTS})

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        SEEN.append({"headers": dict(self.headers), "model": request.get("model"), "path": self.path})
        key = os.environ.get("LLAMA_API_KEY") or os.environ.get("VLLM_API_KEY")
        if key and self.headers["Authorization"] != f"Bearer {key}":
            return self.answer(401, {"error": {"message": "wrong key"}})
        if self.path.endswith("_lora_adapter"):
            return self.change_adapters(request)
        if "messages" not in request or (":" in request["model"] and request["model"] not in ADAPTERS):
            return self.answer(404, {"detail": "Not Found"})
        return self.chat(request["messages"][-1]["content"].split(), request.get("stream"))

    def change_adapters(self, request):
        loads = "lora_path" in request
        if loads and not Path(request["lora_path"], "adapter_model.safetensors").exists():
            return self.answer(404, {"error": "no weights"})
        (ADAPTERS.add if loads else ADAPTERS.remove)(request["lora_name"])
        return self.answer(200, {})

    def chat(self, words, stream):
        """It says the words back. Some are orders too: wait, pause, break, refuse, flood."""
        if "refuse" in words:
            return self.answer(400, {"error": {"message": "too long"}})
        self.close_connection = bool(order("HANGS_UP"))
        if stream and not self.close_connection:
            self.send_response(200)
            self.send_header("Content-Type", "text/event-stream")
            self.send_header("Transfer-Encoding", "chunked")
            self.end_headers()
        for word in words if not self.close_connection else ():
            event = f"data: {json.dumps({'id': str(os.getpid()), 'choices': [{'delta': {'content': f'{word} '}}]})}\n\n"
            if word == "break":  # in mid-event, and cleanly, as llama.cpp does on SIGTERM
                return self.chunk(event[:20]), self.chunk("")
            if stream:
                self.chunk(event)
            while word == "flood":
                self.chunk(event * 1000)
                COUNTS["flooded"] += 1000 * len(event)
            time.sleep(0.01 if word == "pause" else 0)
            if word == "wait" and not self.wait():
                return None
        if self.close_connection:
            return None
        if stream:
            return self.chunk("data: [DONE]\n\n"), self.chunk("")
        usage = {"prompt_tokens": 3, "completion_tokens": len(words)}
        return self.answer(
            200, {"id": str(os.getpid()), "choices": [{"message": {"content": " ".join(words)}}], "usage": usage}
        )

    def chunk(self, text):
        self.wfile.write(f"{len(text):x}\r\n{text}\r\n".encode())

    def wait(self):
        """Says whether the client is still there."""
        while not (order("RESUME") and Path(order("RESUME")).exists()):
            if select.select([self.connection], [], [], 0.02)[0]:
                COUNTS["abandoned"] += 1
                return False
        return True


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
host, port = (sys.argv[sys.argv.index(flag) + 1] for flag in ("--host", "--port"))
ThreadingHTTPServer((host, int(port)), Handler).serve_forever()
