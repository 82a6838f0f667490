"""A minimal valid launch."""


def replica_launch(id="m-0", gpus=(), limit_mib=None, **fields):
    spec = {"id": id, "model": "m", "profile": "p", "gpus": list(gpus), "share_mib": limit_mib, "rank": 0, "parts": 1}
    return {
        "replica": spec | {"digest": None, "definition": None, "replaces": None, "attempt": 1, "crashes": 0},
        "command": {"argv": ["true"], "env": {}},
        "cards": [f"GPU-{index}" for index in gpus],
        "reserve_mib": 0,
        "run_as": None,
        "env": {},
        "secrets": {},
        "package_index": "",
        "weights": {"path": None, "budget_bytes": 0, "shared": False},
        "port_names": [],
        "health": None,
        "queue": None,
        "notes": {},
        "start_timeout": 10,
        "hung_after": 10,
        **fields,
    }
