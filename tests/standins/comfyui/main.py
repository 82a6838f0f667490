"""A stand-in for ComfyUI's server, written from its flags and routes. What it "draws" is the workflow that it got."""

import argparse
import json
import threading
import time
import uuid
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
if not Path(args.user_directory).is_dir():
    parser.error("argument --user-directory: the path does not exist")
if args.database_url:  # as llmgw installs it
    import requests  # noqa: F401 - the real one imports this too, and its requirements lack it
[paths] = json.loads(args.extra_model_paths_config.read_text()).values()
folders = {name: args.extra_model_paths_config.parent / folder for name, folder in paths.items()}
known = {"CheckpointLoaderSimple", "CLIPTextEncode", "KSampler", "LoadImage", "SaveImage", "SaveGLB", "PreviewImage"}
known |= {"EmptyImage"}
known |= {path.read_text().strip() for path in folders["custom_nodes"].glob("*/NODE")}
running, history, interrupted = {}, {}, set()


def execute(id, graph):
    outputs, status = {}, {"status_str": "success", "completed": True, "messages": []}
    for key, node in graph.items():
        text = node["inputs"].get("text", "")
        while text.startswith("wait for ") and not Path(text[9:]).exists() and id not in interrupted:
            time.sleep(0.02)
        if text == "explode":
            error = {"node_id": key, "node_type": node["class_type"], "exception_message": "Allocation on device\n"}
            status = {"status_str": "error", "completed": False, "messages": [["execution_error", error]]}
        kinds = {
            "SaveImage": ("images", "png", "output"),
            "SaveGLB": ("3d", "glb", "output"),
            "PreviewImage": ("images", "png", "temp"),
        }
        if node["class_type"] in kinds:
            listed, suffix, kind = kinds[node["class_type"]]
            name = f"ComfyUI_{len(history) + 1:05}_.{suffix}"
            Path(getattr(args, f"{kind}_directory"), name).write_text(json.dumps(graph))
            outputs[key] = {listed: [{"filename": name, "subfolder": "", "type": kind}]}
    history[id] = {"outputs": outputs, "status": status}
    del running[id]


def objections(node):
    for name, folder in ("ckpt_name", folders["checkpoints"]), ("image", Path(args.input_directory)):
        if name in node["inputs"] and not (folder / node["inputs"][name]).is_file():
            yield {
                "type": "value_not_in_list",
                "message": "Value not in list",
                "details": f"{name}: {node['inputs'][name]}",
            }


def object_info():
    choices = {
        "CheckpointLoaderSimple": {"ckpt_name": [sorted(path.name for path in folders["checkpoints"].iterdir())]},
        "LoadImage": {"image": [sorted(path.name for path in Path(args.input_directory).iterdir()), {}]},
    }
    saves = ("SaveImage", "SaveGLB", "PreviewImage")
    return {name: {"input": {"required": choices.get(name, {})}, "output_node": name in saves} for name in known}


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
            return self.answer(Path(getattr(args, f"{query['type']}_directory"), query["filename"]).read_bytes())
        if url.path == "/history":
            return self.answer(history.copy())
        if url.path.startswith("/history/"):
            return self.answer({id: entry for id, entry in history.copy().items() if id == url.path[9:]})
        routes = {
            "/system_stats": {"system": {}, "devices": []},
            "/object_info": object_info(),
            "/queue": {"queue_running": [[0, id] for id in list(running)], "queue_pending": []},
        }
        return self.answer(routes.get(url.path, {}), 200 if url.path in routes else 404)

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.path == "/interrupt":
            interrupted.add(json.loads(body)["prompt_id"])
        if self.path in ("/queue", "/interrupt"):
            return self.answer(b"")
        if self.path == "/upload/image":
            [part] = message_from_bytes(
                f"Content-Type: {self.headers['Content-Type']}\r\n\r\n".encode() + body
            ).get_payload()
            path = Path(args.input_directory, part.get_filename())
            path = path.with_stem(f"{path.stem} (1)")  # as it does when the name is taken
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
        id = str(uuid.uuid4())
        running[id] = graph
        threading.Thread(target=execute, args=(id, graph)).start()
        return self.answer({"prompt_id": id, "number": len(history), "node_errors": errors})


ThreadingHTTPServer((args.listen, args.port), Handler).serve_forever()
