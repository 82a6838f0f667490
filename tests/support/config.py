"""A config that a test edits as data."""

import json
import shutil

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
        """JSON is YAML."""
        documents = {"cluster.yaml": self.cluster}
        for folder, named in ("catalog", self.models), ("training", self.jobs), ("runtimes", self.runtimes):
            shutil.rmtree(self.folder / folder, ignore_errors=True)
            documents |= {f"{folder}/{name}.yaml": document for name, document in named.items()}
        return write_tree(self.folder, {name: json.dumps(d, indent=1) for name, d in documents.items()} | self.files)
