"""A config that a test edits as data."""

import json
import shutil

from tests.support.tools import write_tree


class Config:
    def __init__(self, root, name="test"):
        self.root, self.folder = root, root / "config"
        self.cluster = {"version": 1, "name": name, "nodes": []}
        self.models, self.files = {}, {}

    def declared(self, name):
        return next(node for node in self.cluster["nodes"] if node["name"] == name)

    def profile(self, model):
        return self.models[model]["profiles"][0]

    def policy(self, **settings):
        self.cluster.setdefault("policy", {}).update(settings)

    def write(self):
        """JSON is YAML."""
        shutil.rmtree(self.folder / "catalog", ignore_errors=True)
        documents = {"cluster.yaml": self.cluster} | {f"catalog/{name}.yaml": m for name, m in self.models.items()}
        return write_tree(self.folder, {name: json.dumps(d, indent=1) for name, d in documents.items()} | self.files)
