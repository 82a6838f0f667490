"""The cached clone of a config repository."""

import fcntl
import hashlib
import os
import re
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO
from urllib.parse import unquote, urlsplit

from llmgw.agent.records import make_way
from llmgw.config.lfs import Pointer
from llmgw.model.desired import Commit
from llmgw.model.errors import LlmgwError
from llmgw.model.text import did_you_mean
from llmgw.source.checkouts import Checkouts
from llmgw.source.commit import DESCRIBE, parse_commit
from llmgw.source.signers import trusting

os.environ.setdefault("GIT_PYTHON_REFRESH", "quiet")  # a missing git is reported below, in a sentence
import git

FETCH_TIMEOUT = 120
_HEAD = "refs/llmgw/HEAD"
_REF = re.compile(r"[\w][\w./+@-]*")
# git sets these while a hook runs. They point at that hook's repository, so they are unset for our commands.
_HOOK_VARIABLES = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_OBJECT_DIRECTORY", "GIT_QUARANTINE_PATH")
# A checkout keeps the pointers, so that only the LFS files that the config reads are fetched.
_WITHOUT_LFS = [arg for setting in ("process=", "smudge=", "required=false") for arg in ("-c", f"filter.lfs.{setting}")]
_HELPER = (
    '!f() { test "$1" != get || printf "username=%s\\npassword=%s\\n" "$LLMGW_GIT_USER" "$LLMGW_GIT_PASSWORD"; }; f'
)


class GitError(LlmgwError):
    pass


class Mirror:
    """A bare clone. If it is damaged, it is cloned again."""

    def __init__(self, cache: Path, source: str) -> None:
        self._url, self._login = _split_login(os.path.abspath(source) if os.path.isdir(source) else source)
        self._folder = cache / hashlib.sha256(self._url.encode()).hexdigest()[:16]
        self.checkouts = Checkouts(self._folder.with_suffix(".trees"))
        if not shutil.which("git"):
            raise GitError("reading a git URL needs git, and this controller has none")
        try:
            cache.mkdir(parents=True, exist_ok=True, mode=0o700)
        except OSError as error:
            raise LlmgwError(
                f"{cache} cannot be made: {error.strerror}; LLMGW_STATE_DIR moves the state directory"
            ) from None

    def fetch(self, ref: str | None, timeout: float = FETCH_TIMEOUT) -> Commit:
        """Fetches the ref, and follows it even through a force-push."""
        if ref and not _REF.fullmatch(ref):
            raise GitError(f'--ref "{ref}" is not a branch, tag or commit')
        wanted = ["+refs/heads/*:refs/heads/*", "+refs/tags/*:refs/tags/*"]
        wanted += [f"+HEAD:{_HEAD}"] if ref in (None, "HEAD") else [f"+{ref}:{ref}"] if ref.startswith("refs/") else []
        with self._locked(timeout):
            # The process that made one of git's lock files also held our lock, so that process has ended.
            for stale in self._folder.rglob("*.lock"):
                stale.unlink()
            try:
                return self._update(wanted, ref, timeout)
            except GitError:
                if self._is_intact():
                    raise
            shutil.rmtree(self._folder, ignore_errors=True)
            return self._update(wanted, ref, timeout)

    def _update(self, wanted: list[str], ref: str | None, timeout: float) -> Commit:
        if not self._folder.exists():
            self._folder.mkdir()
            self._git("init", "--bare", "--quiet", "--template=")
        try:
            fetch = ["-c", "gc.autoDetach=false", "fetch", "--quiet", "--force", "--prune"]
            self._run([*fetch, "--", self._url, *wanted], {}, timeout)
        except GitError as error:
            hint = " (it has no commit on its default branch; name one with --ref)" if "ref HEAD" in str(error) else ""
            raise GitError(f"{self._url} cannot be fetched: {error}{hint}") from None
        for name in _ref_candidates(ref):
            with suppress(GitError):
                return self.commit(name)
        branches = self._git("for-each-ref", "--format=%(refname:lstrip=2)", "refs/heads", "refs/tags").split()
        raise GitError(f'{self._url} has no branch, tag or commit "{ref}". {did_you_mean(ref or "", branches)}'.strip())

    def _is_intact(self) -> bool:
        with suppress(GitError):
            self._git("fsck", "--no-dangling", "--no-progress")
            return True
        return False

    def commit(self, name: str) -> Commit:
        return parse_commit(self._git(*DESCRIBE, "--end-of-options", f"{name}^{{commit}}", "--"))

    def recent(self, ref: str | None, limit: int) -> Iterator[Commit]:
        for name in _ref_candidates(ref):
            with suppress(GitError):
                yield from map(self.commit, self._git("rev-list", "--first-parent", f"-{limit}", name, "--").split())
                return

    def descends(self, newer: str, older: str) -> bool:
        with suppress(GitError):
            self._git("merge-base", "--is-ancestor", "--", older, newer)
            return True
        return False

    def keep(self, ref: str, commit: Commit) -> None:
        """Keeps the commit under a ref of llmgw's own, which no force-push removes."""
        self._git("update-ref", ref, commit.sha)

    def verify(self, commit: Commit, signers: str) -> None:
        with trusting(signers) as (options, env):
            try:
                self._git(*options, "verify-commit", commit.sha, **env)
            except GitError:
                raise LlmgwError(f"commit {commit.sha[:7]} is not signed by a key in {signers}") from None

    def push_file(self, branch: str, name: str, text: str) -> None:
        """Makes the branch one commit with one file."""
        with tempfile.TemporaryDirectory(prefix="llmgw-") as scratch, self._locked():
            Path(scratch, name).write_text(text)
            env = {"GIT_INDEX_FILE": f"{scratch}/index", "GIT_WORK_TREE": scratch}
            self._git("-C", scratch, "update-index", "--add", name, **env)
            identity = ["-c", "user.name=llmgw", "-c", "user.email=llmgw@localhost"]
            tree = self._git("write-tree", **env).strip()
            made = self._git(*identity, "commit-tree", "--no-gpg-sign", "-m", f"Publish {name}", tree).strip()
            self._git("push", "--quiet", "--force", "--no-verify", "--", self._url, f"{made}:refs/heads/{branch}")

    def checkout(self, commit: Commit) -> Path:
        """The folder with the commit's files."""
        try:
            return self.checkouts.get(commit.sha, partial(self._check_out, commit))
        except OSError as error:
            raise GitError(
                f"commit {commit.sha[:7]} cannot be checked out in {self.checkouts.folder}: {error.strerror}"
            ) from None
        except GitError as error:
            with self._locked():
                if self._is_intact():
                    raise
                shutil.rmtree(self._folder, ignore_errors=True)
            raise GitError(f"the cached clone was damaged, and the next fetch clones it again: {error}") from None

    def _check_out(self, commit: Commit, tree: Path) -> None:
        env = {"GIT_INDEX_FILE": f"{tree.parent}/index", "GIT_WORK_TREE": str(tree)}
        self._git("-c", "core.autocrlf=false", *_WITHOUT_LFS, "read-tree", "--reset", "-u", commit.sha, **env)
        # A submodule checks out as an empty folder, which would read as a catalog with no models.
        for entry in self._git("ls-files", "--stage", "-z", **env).split("\0"):
            if entry.startswith("160000 "):
                place = tree / entry.partition("\t")[2]
                place.rmdir()
                place.symlink_to(".submodules-are-not-fetched")

    def fetch_lfs(self, tree: Path, pointer: Pointer) -> Path:
        """Fetched once, and then kept with the clone. `tree` is the checkout, whose .lfsconfig may name the server."""
        place = Path("lfs/objects", pointer.sha256[:2], pointer.sha256[2:4], pointer.sha256)
        file = self._folder / place
        if _sha256(file) != pointer.sha256:
            file.unlink(missing_ok=True)
            # A repo on this machine has the file in its own store, unless that is on a server too.
            if (store := self._local_store()) and (original := store / place).is_file():
                file.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(original, file)
            else:
                self._run_lfs(tree, pointer)
            if _sha256(file) != pointer.sha256:
                raise GitError("what was fetched does not have the digest that its pointer names")
        return file

    def _local_store(self) -> Path | None:
        """A linked worktree shares that of its main repo."""
        if not (repo := Path(self._url.removeprefix("file://"))).is_absolute():
            return None
        own = repo / ".git" if (repo / ".git").exists() else repo
        return Path(self._git("rev-parse", "--git-common-dir", GIT_DIR=str(own)).removesuffix("\n"))

    def _run_lfs(self, tree: Path, pointer: Pointer) -> None:
        if not shutil.which("git-lfs"):
            raise GitError("this controller has no git-lfs to fetch it with; install that")
        settings = {
            "remote.origin.url": f"file://{self._url}" if os.path.isdir(self._url) else self._url,
            "lfs.storage": self._folder / "lfs",
            "lfs.fetchinclude": "",
            "lfs.fetchexclude": "",
        }
        options = [arg for name, value in settings.items() for arg in ("-c", f"{name}={value}")]
        env = {"GIT_WORK_TREE": str(tree), "GIT_LFS_SKIP_SMUDGE": "0", "GIT_LFS_SKIP_DOWNLOAD_ERRORS": "0"}
        text = f"version https://git-lfs.github.com/spec/v1\noid sha256:{pointer.sha256}\nsize {pointer.size}\n"
        try:
            self._run(["-C", str(tree), *options, "lfs", "smudge"], env, FETCH_TIMEOUT, text.encode())
        except GitError as error:
            cause = str(error).rpartition(f"({pointer.sha256}): ")[2].partition(" Errors logged")[0]
            raise GitError(f"it cannot be fetched: {cause}") from None

    @contextmanager
    def _locked(self, timeout: float = FETCH_TIMEOUT) -> Iterator[None]:
        deadline, path = time.monotonic() + timeout, self._folder.with_suffix(".lock")
        make_way(path)
        try:
            with path.open("w") as lock:
                while not _try_lock(lock):
                    if time.monotonic() > deadline:
                        why = f"another fetch did not finish within {timeout:g}s"
                        raise GitError(f"{self._url} cannot be fetched: {why}")
                    time.sleep(0.02)
                yield
        except OSError as error:
            raise GitError(f"the cached clone cannot be used: {error.filename or path}: {error.strerror}") from None

    def _git(self, *args: str, **env: str) -> str:
        return self._run(args, env, FETCH_TIMEOUT)

    def _run(self, args: Sequence[str], env: dict[str, str], timeout: float, given: bytes = b"") -> str:
        env = {**self._login, "GIT_DIR": str(self._folder), **env}
        unset = [arg for name in _HOOK_VARIABLES if name in os.environ and name not in env for arg in ("-u", name)]
        program = ["env", *unset, "git"] if unset else ["git"]
        # A commit's .lfsconfig can name any server, which must not get the login.
        scope = "{}://{}.".format(*urlsplit(self._url)) if self._login and "lfs" in args else ""
        helper = ["-c", "credential.helper=", "-c", f"credential.{scope}helper={_HELPER}"] if self._login else []
        # In a session of its own, git cannot prompt at the terminal, and its helpers can be killed with it.
        running = git.Git().execute(
            [*program, *helper, *args],
            as_process=True,
            istream=subprocess.PIPE,
            env={**env, "GIT_TERMINAL_PROMPT": "0"},
            start_new_session=True,
        )
        child = running.proc
        assert child
        try:
            out, errors = child.communicate(given, timeout)
        except BaseException as error:
            os.killpg(child.pid, signal.SIGKILL)
            if isinstance(error, subprocess.TimeoutExpired):
                raise GitError(f"git did not finish within {timeout:g}s") from None
            raise
        if child.returncode:
            raise GitError(" ".join(errors.decode(errors="replace").replace("fatal: ", "").split())[:500])
        return str(out.decode(errors="replace"))


def _sha256(path: Path) -> str | None:
    with suppress(OSError), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
    return None


def _try_lock(file: IO[str]) -> bool:
    with suppress(BlockingIOError):
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    return False


def _ref_candidates(ref: str | None) -> list[str]:
    """The branch comes first. git itself prefers a tag of the same name, which anyone who may push tags could abuse."""
    return [_HEAD] if ref in (None, "HEAD") else [f"refs/heads/{ref}", str(ref)] if _REF.fullmatch(str(ref)) else []


def _split_login(url: str) -> tuple[str, dict[str, str]]:
    """Takes a token out of the URL, so that it reaches git by the environment and no command line or message."""
    if not url.startswith(("http://", "https://")) or "@" not in urlsplit(url).netloc:
        return url, {}
    parts = urlsplit(url)
    login = {"LLMGW_GIT_USER": unquote(parts.username or ""), "LLMGW_GIT_PASSWORD": unquote(parts.password or "")}
    return parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl(), login
