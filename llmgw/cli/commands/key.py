import json
import re
import secrets
import sys
import time
from argparse import ArgumentParser, Namespace
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from llmgw.cli import options
from llmgw.cli.render.output import as_json, columns, note, show
from llmgw.model.codec import read_time
from llmgw.model.desired import Desired
from llmgw.model.errors import LlmgwError
from llmgw.model.gateway import ApiKey, is_key_hash, key_hash, split_adapter
from llmgw.model.text import did_you_mean, iso, some

EXAMPLE = "llmgw key new ci --model llama --requests-per-minute 600 --expires 90d"
_LIMITS = ("requests_per_minute", "tokens_per_day", "max_concurrent")


def _flag(limit: str) -> str:
    return f"--{limit.replace('_', '-')}"


def configure(parser: ArgumentParser) -> None:
    verbs = "new: make an API key, and print its entry for cluster.yaml. revoke: reject it at once, and permanently"
    parser.add_argument("verb", choices=["new", "list", "revoke"], help=f"{verbs}. list: show all, with their last use")
    parser.add_argument("name", metavar="NAME", nargs="?", help="the API key's name; for revoke, its hash will do too")
    options.add_source(parser)
    options.add_json(parser)
    parser.add_argument("--model", action="append", help="a model that it may use; repeatable (default: all)")
    parser.add_argument("--team", help="the team in gateway.teams that it belongs to (default: none)")
    for limit in _LIMITS:
        parser.add_argument(_flag(limit), metavar="N", type=options.whole_number, help="default: no limit")
    parser.add_argument("--expires", metavar="WHEN", type=_expiry, help="as in 90d or 2027-03-31 (default: never)")
    parser.add_argument("--operator", action="store_true", help="it may also see the fleet page and the metrics")


def _expiry(text: str) -> float:
    with suppress(ValueError):
        if "-" in text:
            return read_time(text)
    return int(time.time() + options.duration(text))


def run(args: Namespace) -> None:
    if (args.name is None) != (args.verb == "list"):
        raise LlmgwError(f"`key {args.verb}` " + ("takes no NAME" if args.name else "needs the API key's NAME"))
    {"new": _new, "list": _list, "revoke": _revoke}[args.verb](args)


def _new(args: Namespace) -> None:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,62}", args.name):
        raise LlmgwError('an API key\'s name has up to 63 letters, digits, ".", "_" and "-"')
    limits = {limit: getattr(args, limit) for limit in _LIMITS}
    if zero := [limit for limit, value in limits.items() if value == 0]:
        raise LlmgwError(f"{_flag(zero[0])} must be at least 1")
    if args.model or args.team:
        with suppress(LlmgwError):  # an API key can be made with no config at hand
            _warn_of_unknown_names(args, options.read_config(args))
    key = f"llmgw-{secrets.token_urlsafe(32)}"
    entry = {"name": args.name, "hash": key_hash(key), "team": args.team, "models": args.model, **limits}
    entry |= {"expires": args.expires and iso(args.expires), "operator": args.operator}
    entry = {name: value for name, value in entry.items() if value}
    if args.json:
        sys.stdout.write(as_json({"format": 1, "key": key, "entry": entry}))
        return
    rows = [f"    {' ' if at else '-'} {name}: {json.dumps(value)}" for at, (name, value) in enumerate(entry.items())]
    intro = [
        "The API key, which is kept nowhere and cannot be shown again:",
        "",
        f"  {key}",
        "",
        "Commit this in cluster.yaml:",
    ]
    show([line] for line in (*intro, "", "gateway:", "  keys:", *rows))


def _warn_of_unknown_names(args: Namespace, desired: Desired) -> None:
    models = {name for entries in (desired.models, desired.upstreams) for entry in entries for name in entry.names}
    for name in {split_adapter(model, models)[0] for model in args.model or ()} - models:
        note(f'warning: the catalog has no model named "{name}" now. {did_you_mean(name, models)}', "yellow")
    teams = [team.name for team in desired.gateway.teams]
    if args.team and args.team not in teams:
        note(f'warning: gateway.teams has no team named "{args.team}" now. {did_you_mean(args.team, teams)}', "yellow")


def _list(args: Namespace) -> None:
    from llmgw.cli import live
    from llmgw.cli.usage import read_sheets

    with live.open_cluster_state(args) as (desired, fleet, cluster_state):
        revoked, last_used = dict(cluster_state.under("revoked")), dict[str, float]()
        for row in (row for sheet in read_sheets(fleet, since="") for row in sheet["rows"]):
            last_used[row["key"]] = max(row["last_used"], last_used.get(row["key"], 0))
    keys = [_described(key, key.hash in revoked, last_used.get(key.name)) for key in desired.gateway.keys or ()]
    teams = [asdict(team) for team in desired.gateway.teams]
    if args.json:
        sys.stdout.write(as_json({"format": 1, "keys": keys, "teams": teams}))
    elif keys:
        heads = ["NAME", "TEAM", "STATE", "MODELS", "LIMITS", "EXPIRES", "LAST USED"]
        show(columns([heads, *map(_row, keys)], indent=""))
        if teams:
            rows = [[team["name"], *_limits(team)] for team in teams]
            show(
                [
                    [],
                    ["A team's limits apply to its API keys as well:"],
                    *columns([["TEAM", "MODELS", "LIMITS"], *rows], ""),
                ]
            )
    else:
        show([["The config has no API keys."]])


def _described(key: ApiKey, revoked: bool, last_used: float | None) -> dict[str, Any]:
    expired = key.expires is not None and key.expires <= time.time()
    return {
        "name": key.name,
        "team": key.team or None,
        "state": "revoked" if revoked else "expired" if expired else "valid",
        "revoked": revoked,
        **{name: getattr(key, name) for name in ("operator", "models", *_LIMITS)},
        "expires": key.expires and iso(key.expires),
        "last_used": last_used and iso(last_used),
    }


def _limits(holder: dict[str, Any]) -> list[str]:
    limits = ", ".join(f"{limit} {holder[limit]:,}" for limit in _LIMITS if holder.get(limit))
    return ["all" if holder["models"] is None else some(holder["models"]) or "none", limits or "-"]


def _row(key: dict[str, Any]) -> list[str]:
    times = (key[name] or "never" for name in ("expires", "last_used"))
    return [key["name"], key["team"] or "-", key["state"] + ", operator" * key["operator"], *_limits(key), *times]


def _revoke(args: Namespace) -> None:
    from llmgw.cli import live

    with live.open_cluster_state(args) as (desired, _, cluster_state):
        known = {key.name: key.hash for key in desired.gateway.keys or ()}
        hash = args.name if is_key_hash(args.name) else known.get(args.name)
        if not hash:
            hint = did_you_mean(args.name, known) or "give its hash instead"
            # The name is not repeated, since the user may have given the API key itself.
            raise LlmgwError(f"the config has no API key of that name; {hint}")
        cluster_state.request(f"revoked/{hash}")
    if args.json:
        sys.stdout.write(as_json({"format": 1, "revoked": hash}))
    else:
        show(
            [[f"{args.name} is revoked permanently, whatever a commit says. Take it out of cluster.yaml when you can."]]
        )
