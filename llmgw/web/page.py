"""The fleet page, as one self-contained HTML file."""

import base64
import hashlib
import json
from functools import cache
from importlib.resources import files

from llmgw.model.desired import Desired
from llmgw.model.errors import LlmgwError
from llmgw.model.plan import Plan
from llmgw.model.snapshot import Snapshot
from llmgw.model.text import iso
from llmgw.planner.plan import plan as make_plan
from llmgw.planner.predict import predict
from llmgw.store.history import History
from llmgw.web.view import Data, Tails, fleet_view, step_data

APPLIES_SHOWN, STEPS_SHOWN = 30, 100


@cache
def _asset(name: str) -> str:
    return (files("llmgw.web") / name).read_text(encoding="utf-8")


def _csp_hash(name: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(_asset(name).encode()).digest()).decode()}'"


def page(views: Data | None = None, *, for_user: bool = False) -> str:
    """Without `views`, the page polls the gateway for as long as it is open: for the fleet, or for one API key."""
    policy = f"default-src 'none'; script-src {_csp_hash('page.js')}; style-src {_csp_hash('page.css')}; img-src data:"
    parts = {
        "POLICY": policy + ("" if views else "; connect-src 'self'"),
        "VIEWER": "user" if for_user else "operator",
        "STYLE": _asset("page.css"),
        "SCRIPT": _asset("page.js"),
        "DATA": json.dumps(views).replace("<", "\\u003c"),  # substituted last, since it holds untrusted text
    }
    text = _asset("page.html")
    for name, part in parts.items():
        text = text.replace(f"@{name}@", part, 1)
    return text


def plan_page(desired: Desired, snapshot: Snapshot, plan: Plan) -> str:
    later = predict(desired, snapshot, plan)
    before = fleet_view(desired, snapshot, plan, most_steps=None)
    return page({"before": before, "after": fleet_view(desired, later, make_plan(desired, later), most_steps=0)})


def live_data(desired: Desired, snapshot: Snapshot, holder: str | None, tails: Tails) -> bytes:
    try:
        applies = [apply for apply in History().latest(APPLIES_SHOWN, None) if apply["cluster"] == desired.name]
    except LlmgwError:  # the page is still useful without the history
        applies = []
    history = [
        {
            **{key: apply[key] for key in ("id", "revision", "subject", "author", "command", "outcome")},
            "began": iso(apply["began"]),
            "steps": list(map(step_data, apply["steps"][:STEPS_SHOWN])),
            "step_count": len(apply["steps"]),
        }
        for apply in applies
    ]
    data = fleet_view(desired, snapshot, make_plan(desired, snapshot), tails, unattended=not holder)
    return json.dumps({**data, "held_by": holder, "history": history}).encode()
