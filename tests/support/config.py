"""A config that a test edits as data."""

import json

from tests.support.tools import write_tree


class Config:
    def __init__(self, root, name="test"):
        self.root, self.folder = root, root / "config"
        self.cluster = {"version": 1, "name": name, "nodes": []}
        self.models, self.jobs, self.runtimes, self.files = {}, {}, {}, {}

    def declared(self, name):
        return next(node for node in self.cluster["nodes"] if node["name"] == name)

    def profile(self, model):
        return self.models[model]["profiles"][0]

    def policy(self, **settings):
        self.cluster.setdefault("policy", {}).update(settings)

    def job(self, name="j", **settings):
        """On the built-in runtime, unless it names another."""
        usual = {} if "runtime" in settings else {"model": "m", "data": "pairs.jsonl"}
        self.files.setdefault("pairs.jsonl", '{"q": "Which floor?", "a": "The third."}\n')
        self.jobs[name] = {"name": name, **usual, **settings}
        return self

    def runtime(self, name="r", **settings):
        self.runtimes[name] = {"name": name, **settings}
        return self

    def write(self):
        """JSON is YAML. Unchanged files are left alone, since a controller may be reading them."""
        documents = {"cluster.yaml": self.cluster}
        folders = {"catalog": self.models, "training": self.jobs, "runtimes": self.runtimes}
        for folder, named in folders.items():
            documents |= {f"{folder}/{name}.yaml": document for name, document in named.items()}
        files = {name: json.dumps(document, indent=1) for name, document in documents.items()} | self.files
        for folder in folders:
            for path in (self.folder / folder).rglob("*"):
                if path.is_file() and str(path.relative_to(self.folder)) not in files:
                    path.unlink()
        return write_tree(self.folder, files)
