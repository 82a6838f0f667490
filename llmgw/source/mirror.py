"""The cached clone of a config repository."""

import fcntl
import hashlib
import os
import re
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import unquote, urlsplit

from llmgw.model.desired import Commit
from llmgw.model.errors import LlmgwError
from llmgw.model.words import did_you_mean
from llmgw.source.commit import DESCRIBE, described

os.environ.setdefault("GIT_PYTHON_REFRESH", "quiet")  # a missing git is reported below, in a sentence
import git

FETCH_TIMEOUT = 120
_HEAD = "refs/llmgw/HEAD"
_REF = re.compile(r"[\w][\w./+@-]*")
# Set while a git hook runs, and about that hook's repository.
_HOOK_VARIABLES = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_OBJECT_DIRECTORY", "GIT_QUARANTINE_PATH")
_HELPER = (
    '!f() { test "$1" != get || printf "username=%s\\npassword=%s\\n" "$LLMGW_GIT_USER" "$LLMGW_GIT_PASSWORD"; }; f'
)


class GitError(LlmgwError):
    pass


class Mirror:
    """A bare clone, which only ever holds what can be fetched again."""

    def __init__(self, cache: Path, source: str) -> None:
        self._url, self._login = _split_login(os.path.abspath(source) if os.path.isdir(source) else source)
        self._folder = cache / hashlib.sha256(self._url.encode()).hexdigest()[:16]
        if not shutil.which("git"):
            raise GitError("reading a git URL needs git, and this controller has none")
        try:
            cache.mkdir(parents=True, exist_ok=True, mode=0o700)
        except OSError as error:
            raise LlmgwError(f"{cache} cannot be made: {error.strerror}; LLMGW_STATE_DIR moves the store") from None

    def fetch(self, ref: str | None) -> Commit:
        """Follows the remote wherever it went, also through a force-push."""
        if ref and not _REF.fullmatch(ref):
            raise GitError(f'--ref "{ref}" is no branch, tag or commit')
        wanted = ["+refs/heads/*:refs/heads/*", "+refs/tags/*:refs/tags/*"]
        wanted += [f"+HEAD:{_HEAD}"] if ref in (None, "HEAD") else [f"+{ref}:{ref}"] if ref.startswith("refs/") else []
        with self._locked():
            # Whoever made a lock file held our lock too, and so is gone.
            for stale in self._folder.rglob("*.lock"):
                stale.unlink()
            try:
                return self._update(wanted, ref)
            except GitError:
                if self._sound():
                    raise
            shutil.rmtree(self._folder, ignore_errors=True)
            return self._update(wanted, ref)

    def _update(self, wanted: list[str], ref: str | None) -> Commit:
        if not self._folder.exists():
            self._folder.mkdir()
            self._git("init", "--bare", "--quiet", "--template=")
        try:
            self._git("-c", "gc.autoDetach=false", "fetch", "--quiet", "--force", "--prune", "--", self._url, *wanted)
        except GitError as error:
            hint = " (it has no commit on its default branch; name one with --ref)" if "ref HEAD" in str(error) else ""
            raise GitError(f"{self._url} cannot be fetched: {error}{hint}") from None
        branches = self._git("for-each-ref", "--format=%(refname:lstrip=2)", "refs/heads", "refs/tags").split()
        # git prefers a tag to a branch of the same name, and anyone who may push a tag could use that.
        for name in [_HEAD] if ref in (None, "HEAD") else [f"refs/heads/{ref}", str(ref)]:
            with suppress(GitError):
                return self.commit(name)
        raise GitError(f'{self._url} has no branch, tag or commit "{ref}". {did_you_mean(ref or "", branches)}'.strip())

    def _sound(self) -> bool:
        with suppress(GitError):
            self._git("fsck", "--no-dangling", "--no-progress")
            return True
        return False

    def commit(self, name: str) -> Commit:
        return described(self._git(*DESCRIBE, f"{name}^{{commit}}", "--"))

    @contextmanager
    def checkout(self, commit: Commit) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(prefix="llmgw-") as scratch:
            tree = Path(scratch, "tree")
            tree.mkdir()
            with self._locked():
                index = {"GIT_INDEX_FILE": f"{scratch}/index", "GIT_WORK_TREE": str(tree)}
                self._git("-c", "core.autocrlf=false", "read-tree", "--reset", "-u", commit.sha, **index)
                entries = self._git("ls-files", "--stage", "-z", **index).split("\0")
            # A submodule checks out as an empty folder, which would read as a catalog with no models.
            for entry in entries:
                if entry.startswith("160000 "):
                    place = tree / entry.partition("\t")[2]
                    place.rmdir()
                    place.symlink_to(".submodules-are-not-fetched")
            yield tree

    @contextmanager
    def _locked(self) -> Iterator[None]:
        with self._folder.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    def _git(self, *words: str, **env: str) -> str:
        env = {**self._login, "GIT_DIR": str(self._folder), **env}
        unset = [word for name in _HOOK_VARIABLES if name in os.environ and name not in env for word in ("-u", name)]
        program = ["env", *unset, "git"] if unset else ["git"]
        helper = ["-c", "credential.helper=", "-c", f"credential.helper={_HELPER}"] if self._login else []
        # In a session of its own it cannot ask at the terminal, and its helpers can be ended with it.
        running = git.Git().execute(
            [*program, *helper, *words],
            as_process=True,
            env={**env, "GIT_TERMINAL_PROMPT": "0"},
            start_new_session=True,
        )
        child = running.proc
        assert child
        try:
            out, errors = child.communicate(timeout=FETCH_TIMEOUT)
        except BaseException as error:
            os.killpg(child.pid, signal.SIGKILL)
            if isinstance(error, subprocess.TimeoutExpired):
                raise GitError(f"git did not finish within {FETCH_TIMEOUT}s") from None
            raise
        if child.returncode:
            raise GitError(" ".join(errors.decode(errors="replace").replace("fatal: ", "").split())[:500])
        return str(out.decode(errors="replace"))


def _split_login(url: str) -> tuple[str, dict[str, str]]:
    """Takes a token out of the URL, so that it reaches git by the environment and no command line or message."""
    if not url.startswith(("http://", "https://")) or "@" not in urlsplit(url).netloc:
        return url, {}
    parts = urlsplit(url)
    login = {"LLMGW_GIT_USER": unquote(parts.username or ""), "LLMGW_GIT_PASSWORD": unquote(parts.password or "")}
    return parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl(), login
