import json

import pytest

from tests.support.offline import A100
from tests.support.shapes import LLAMA_3_8B


@pytest.fixture
def locked(site, hub):
    """A site whose source has 15 GiB of weights, according to the hub."""

    def lock(config=LLAMA_3_8B, size=15 * 2**30, code=0, **profile):
        hub.publish("org/m", {"config.json": json.dumps(config).encode(), "model.safetensors": b"tensors"})
        hub.claims_size = size
        site.cluster["env"] = hub.env
        assert site.model("m", source="hf://org/m", **profile).cli("lock", "--update") == code
        return site.desired().models[0].profiles[0]

    site.node("a", *[A100] * 2)
    return lock
