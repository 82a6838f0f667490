"""Reads llmgw.lock, and lays its pins and estimates over profiles."""

from dataclasses import replace

from llmgw.config.entry import Entry
from llmgw.config.files import Files
from llmgw.config.jsonfile import parse_json, refuse
from llmgw.config.problems import ConfigError, Problem
from llmgw.config.schema import faults
from llmgw.engines import ENGINES
from llmgw.engines.memory import Unknown
from llmgw.model.codec import decode
from llmgw.model.desired import Profile
from llmgw.model.lock import LOCK_FILE, Lock
from llmgw.model.source import hub_source


def read_lock(files: Files, problems: list[Problem]) -> Lock | None:
    if not files.exists(LOCK_FILE):
        return None
    try:
        file = files.read(LOCK_FILE)
        data = parse_json(file)
        refuse(file, faults("lock", data))
    except ConfigError as error:
        problems += [
            replace(problem, hint=problem.hint or "`llmgw lock --update` writes it anew") for problem in error.problems
        ]
        return None
    return decode(Lock, data)


def locked(profile: Profile, entry: Entry, lock: Lock) -> Profile:
    pin = lock.sources.get(profile.source)
    if not (pin or profile.auto_share or lock.engines):
        return profile
    estimate = None
    try:
        if not hub_source(profile.source):
            raise Unknown("the size of weights on the nodes is unknown; give a number of MiB")
        if not pin:
            raise Unknown(f"{LOCK_FILE} does not have {profile.source}; run `llmgw lock` and commit the file")
        estimate = ENGINES[profile.engine].estimate(profile, pin)
    except Unknown as why:
        if profile.auto_share:
            entry.refuse("gpu_memory_mib", f'"auto" cannot be worked out: {why}')
    return replace(
        profile,
        source=lock.pin(profile.source),
        locked_version=lock.engines.get(profile.engine),
        share_mib=estimate.total if estimate and profile.auto_share else profile.share_mib,
        estimate=(estimate.total, str(estimate)) if estimate else None,
    )
