"""A stand-in for ComfyUI's server, written from its flags and routes. What it "draws" is the workflow that it got."""

import argparse
import base64
import json
import os
import threading
import time
import uuid
from collections import defaultdict
from email import message_from_bytes
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

parser = argparse.ArgumentParser()
for flag in "listen", "database-url", *(f"{name}-directory" for name in ("input", "output", "temp", "user")):
    parser.add_argument(f"--{flag}")
parser.add_argument("--port", type=int)
parser.add_argument("--extra-model-paths-config", type=Path)
parser.add_argument("--cpu", action="store_true")
args = parser.parse_args()
args.temp_directory += "/temp"
os.makedirs(args.temp_directory, exist_ok=True)
if not Path(args.user_directory).is_dir():
    parser.error("argument --user-directory: the path does not exist")
if args.database_url:  # as llmgw installs it
    import requests  # noqa: F401 - the real one imports this too, and its requirements lack it
folders = defaultdict(list)
for paths in json.loads(args.extra_model_paths_config.read_text()).values():
    for name, folder in paths.items():
        folders[name].append(args.extra_model_paths_config.parent / folder)
folders["input"] = [Path(args.input_directory)]
# For each loader, its input and the folder of that input's choices. For each output node, what it reports.
LOADERS = {"CheckpointLoaderSimple": ("ckpt_name", "checkpoints"), "VAELoader": ("vae_name", "vae")}
LOADERS |= {"LoadImage": ("image", "input")}
SAVERS = {"SaveImage": ("images", "png", "output"), "SaveGLB": ("3d", "glb", "output")}
SAVERS |= {"PreviewImage": ("images", "png", "temp"), "SaveAudio": ("audio", "flac", "output")}
SAVERS |= {"SaveVideo": ("images", "mp4", "output"), "StableFast3DSave": ("glbs", None, None)}
LARGEST = {"seed": 2**64 - 1, "width": 16384, "steps": 10000}
known = {"CLIPTextEncode", "KSampler", "EmptyImage", *LOADERS, *SAVERS}
known |= {path.read_text().strip() for folder in folders["custom_nodes"] for path in folder.glob("*/**/NODE")}
pending, running, history, interrupted, cache = {}, {}, {}, set(), {}


def choices(folder):
    return sorted(path.name for each in folders[folder] for path in each.glob("*") if path.is_file())


def failure(key, node):
    """Runs the node."""
    text = node["inputs"].get("text", "")
    while text.startswith("wait for ") and not Path(text[9:]).exists() and not interrupted.intersection(running):
        time.sleep(0.02)
    if text == "crash":
        os._exit(139)
    error = {"node_id": key, "node_type": node["class_type"], "exception_message": "Allocation on device\n"}
    if interrupted.intersection(running):
        return "execution_interrupted", {}
    if node["class_type"] == "LoadImage" and not Path(args.input_directory, node["inputs"]["image"]).stat().st_size:
        return "execution_error", error | {"exception_type": "PIL.UnidentifiedImageError"}
    return ("execution_error", error) if text == "explode" else None


def save(node, graph):
    listed, suffix, kind = SAVERS[node["class_type"]]
    inputs = {path.name: path.read_text(errors="replace") for path in folders["input"][0].iterdir()}
    drawn = json.dumps({**graph, "input": inputs})
    if not suffix:
        return {listed: [base64.b64encode(b"glTF" + drawn.encode()).decode()]}
    folder = Path(getattr(args, f"{kind}_directory"))
    name = f"ComfyUI_{max((int(path.name[8:13]) for path in folder.iterdir()), default=0) + 1:05}_.{suffix}"
    (folder / name).write_text(drawn)
    return {listed: [{"filename": name, "subfolder": "", "type": kind}]}


def execute(graph):
    """A graph that is the same as the last one has its outputs from the cache, whether or not their files exist."""
    if outputs := cache.get(json.dumps(graph)):
        return {"outputs": outputs, "status": {"status_str": "success", "completed": True, "messages": []}}
    outputs, message = {}, None
    for key, node in graph.items():
        if not (message := message or failure(key, node)) and node["class_type"] in SAVERS:
            outputs[key] = save(node, graph)
    cache.clear(), cache.update({} if message else {json.dumps(graph): outputs})
    status = {"status_str": "error" if message else "success", "completed": not message, "messages": [message]}
    return {"outputs": outputs, "status": status}


def work():
    """One at a time."""
    while True:
        for id in list(pending)[:1]:
            running[id] = pending[id]
            pending.pop(id, None)
            history[id] = execute(running[id])
            del running[id]
        time.sleep(0.01)


def objections(node):
    input, folder = LOADERS.get(node["class_type"], (None, None))
    for name, value in node["inputs"].items():
        found = {"details": f"{name}: {value}", "extra_info": {"input_name": name}}
        if name == input and value not in choices(folder):
            kind = "custom_validation_failed" if folder == "input" else "value_not_in_list"
            yield found | {"type": kind, "message": kind.replace("_", " ").capitalize()}
        elif name in LARGEST and int(value) > LARGEST[name]:
            yield found | {
                "type": "value_bigger_than_max",
                "message": f"Value {value} bigger than max of {LARGEST[name]}",
            }


def object_info():
    required = {name: {input: [choices(folder)]} for name, (input, folder) in LOADERS.items()}
    return {name: {"input": {"required": required.get(name, {})}, "output_node": name in SAVERS} for name in known}


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def answer(self, body, status=200):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(body if isinstance(body, bytes) else json.dumps(body).encode())

    def do_GET(self):
        url = urlsplit(self.path)
        if url.path == "/view":
            query = dict(parse_qsl(url.query))
            path = Path(getattr(args, f"{query['type']}_directory"), query["filename"])
            return self.answer(path.read_bytes()) if path.exists() else self.answer(b"", 404)
        if url.path == "/history":
            return self.answer(history.copy())
        if url.path.startswith("/history/"):
            return self.answer({id: entry for id, entry in history.copy().items() if id == url.path[9:]})
        routes = {
            "/system_stats": {"system": {}, "devices": []},
            "/object_info": object_info(),
            "/queue": {
                "queue_running": [[0, id] for id in list(running)],
                "queue_pending": [[0, id] for id in list(pending)],
            },
        }
        return self.answer(routes.get(url.path, {}), 200 if url.path in routes else 404)

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.path == "/interrupt":
            interrupted.add(json.loads(body)["prompt_id"])
        if self.path in ("/queue", "/interrupt", "/history"):
            for id in json.loads(body).get("delete", ()):
                (pending if self.path == "/queue" else history).pop(id, None)
            return self.answer(b"")
        if self.path == "/upload/image":
            [part] = message_from_bytes(
                f"Content-Type: {self.headers['Content-Type']}\r\n\r\n".encode() + body
            ).get_payload()
            path = Path(args.input_directory, part.get_filename())
            path = path.with_stem(f"{path.stem} (1)") if path.exists() else path
            path.write_bytes(part.get_payload(decode=True))
            return self.answer({"name": path.name, "subfolder": "", "type": "input"})
        graph = json.loads(body)["prompt"]
        for node in graph.values():
            if node["class_type"] not in known:
                message = f"Cannot execute because node {node['class_type']} does not exist."
                return self.answer({"error": {"type": "invalid_prompt", "message": message}, "node_errors": {}}, 400)
        errors = {
            key: {"class_type": n["class_type"], "errors": found}
            for key, n in graph.items()
            if (found := list(objections(n)))
        }
        if errors:  # every output is taken to depend on every node
            error = {"type": "prompt_outputs_failed_validation", "message": "Prompt outputs failed validation"}
            return self.answer({"error": error, "node_errors": errors}, 400)
        pending[id := str(uuid.uuid4())] = graph
        return self.answer({"prompt_id": id, "number": len(history), "node_errors": errors})


threading.Thread(target=work, daemon=True).start()
ThreadingHTTPServer((args.listen, args.port), Handler).serve_forever()
