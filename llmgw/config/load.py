"""Reads a whole config, and reports everything that is wrong with it at once."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from llmgw.config.catalog import Catalog
from llmgw.config.checks import refuse_unknown_adapters
from llmgw.config.cluster import read_cluster
from llmgw.config.entry import Entry, checked
from llmgw.config.files import FetchLfs, Files
from llmgw.config.lock import read_lock
from llmgw.config.problems import ConfigError, Problem
from llmgw.config.tree import Document, documents
from llmgw.model.desired import Commit, Desired, Model
from llmgw.model.gateway import split_adapter
from llmgw.model.images import can_be_pinned
from llmgw.model.lock import LOCK_FILE, Lock
from llmgw.model.source import hub_source, pinned
from llmgw.model.text import did_you_mean, some

CLUSTER_FILE = "cluster.yaml"


def load(
    root: Path,
    repo: Path | None = None,
    commit: Commit | None = None,
    *,
    catalog: bool = True,
    lock: bool = True,
    fetch_lfs: FetchLfs | None = None,
) -> Desired:
    """Without `catalog` only cluster.yaml is read: enough to reach the nodes, whatever state the rest is in."""
    files = Files(root, repo, fetch_lfs)
    if not files.exists(CLUSTER_FILE):
        hint = did_you_mean(CLUSTER_FILE, os.listdir(root)).replace("did you mean", "is it")
        hint = hint or "name the config with -C and --path, or write one with `llmgw init`"
        raise ConfigError([Problem(CLUSTER_FILE, 0, "there is no such file in the config's root", hint)])
    problems: list[Problem] = []
    warnings: list[str] = []
    pins = read_lock(files, problems) if catalog and lock else None
    desired = replace(_cluster(files, pins or Lock(), problems) or Desired("", ()), commit=commit, root=files.root)
    if catalog:
        damaged = not pins and files.exists(LOCK_FILE)  # that is one mistake, not one for each "auto"
        entries = _entries(files, "catalog", "model", problems)
        read = Catalog(entries, files, (pins or Lock()) if lock and not damaged else None, desired.nodes)
        runtimes, jobs = (
            list(_entries(files, *kind, problems)) for kind in (("runtimes", "runtime"), ("training", "job"))
        )
        # What a fallback or a job names may be in a document that was refused, and that is one mistake.
        others = len(problems)
        models, upstreams = read.linked()
        desired = replace(desired, models=models, upstreams=upstreams)
        if runtimes or jobs:
            from llmgw.config.training import read_jobs  # a config without jobs is spared loading it

            desired = replace(desired, jobs=read_jobs(runtimes, jobs, desired, files, pins or Lock(), warnings))
        refuse_unknown_adapters(read.with_checks, desired.jobs)
        read.refuse_ambiguous_aliases(desired.adapter_names)
        if others:
            problems[others:] = [problem for problem in problems[others:] if not problem.dangling]
    if problems:
        raise ConfigError(problems)
    warnings += [*_unpinned(desired, pins), *_conflicts(desired.models)] if pins else []
    warnings += _unknown_to_teams(desired) if catalog else ()
    sources = pins.sources if pins else {}
    sizes = {pinned(source, pin.revision): pin.bytes + pin.projector_bytes for source, pin in sources.items()}
    return replace(desired, warnings=tuple(dict.fromkeys(warnings)), download_bytes=sizes)


def _unknown_to_teams(desired: Desired) -> Iterator[str]:
    """It is no error, or retiring a model would wait on every team that names it."""
    for team in (team for team in desired.gateway.teams if team.models):
        names = {name for entries in (desired.models, desired.upstreams) for entry in entries for name in entry.names}
        for name in sorted({split_adapter(written, names)[0] for written in team.models or ()} - names):
            yield f'the team {team.name} may use "{name}", which the catalog lacks. {did_you_mean(name, names)}'.strip()


def _unpinned(desired: Desired, lock: Lock) -> tuple[str, ...]:
    known = {pinned(source, pin.revision) for source, pin in lock.sources.items()}
    loose = sorted({source for source in desired.sources if hub_source(source)} - known)
    pinned_data = {pinned(source, commit) for source, commit in lock.datasets.items()}
    loose += sorted(
        {source for job in desired.jobs for source in job.datasets.values() if hub_source(source)} - pinned_data
    )
    loose += sorted(filter(can_be_pinned, desired.images))
    return (f"{LOCK_FILE} does not pin {some(loose)}; run `llmgw lock`",) if loose else ()


def _conflicts(models: Sequence[Model]) -> Iterator[str]:
    """They are no errors, so that a mistake in one profile does not hold up the rest of the fleet."""
    for model in models:
        for profile in model.profiles:
            for conflict in profile.conflicts:
                verdict = "cannot start" if conflict.fatal else "may not work"
                yield f"{conflict.where}: profile {profile.name} of {model.name} {verdict}: {conflict.message}"


def _cluster(files: Files, lock: Lock, problems: list[Problem]) -> Desired | None:
    earlier = len(problems)
    found = _documents(files, CLUSTER_FILE, problems)
    if not found:
        if len(problems) == earlier:
            problems.append(Problem(CLUSTER_FILE, 0, "it is empty", 'it needs "version", "name" and "nodes"'))
        return None
    problems += [extra.problem((), "cluster.yaml holds one document, and this is a second") for extra in found[1:]]
    entry = checked("cluster", found[0], problems)
    return read_cluster(entry, files, lock) if entry else None


def _entries(files: Files, folder: str, kind: str, problems: list[Problem]) -> Iterator[Entry]:
    for name in files.yaml_in(folder, problems):
        for document in _documents(files, name, problems):
            if entry := checked(kind, document, problems):
                yield entry


def _documents(files: Files, name: str, problems: list[Problem]) -> list[Document]:
    try:
        return documents(files.read(name), problems)
    except ConfigError as error:
        problems += error.problems
        return []
