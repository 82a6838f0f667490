import json
import os
import shutil
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from llmgw.model.errors import LlmgwError
from llmgw.source.origin import Origin
from tests.support.tools import commit, git, program

DATA = b"\0the job's own data"


@pytest.fixture
def repo(site, tmp_path, monkeypatch):
    """A job's file and a picture are in LFS, on a machine where git-lfs is set up."""
    program("git-lfs")
    monkeypatch.setenv("HOME", str(tmp_path))
    git(tmp_path, "lfs", "install", "--skip-repo")
    site.node("a").runtime(command=["true"]).job(runtime="r", files=["data.bin"])
    site.files |= {"data.bin": DATA, "logo.png": b"PNG", ".gitattributes": "*.bin filter=lfs\n*.png filter=lfs\n"}
    commit(site.write())
    assert git(site.folder, "show", "HEAD:data.bin").startswith("version ")
    return site.folder


def read(repo, **origin):
    return Origin(**{"source": f"file://{repo}", **origin}).read(repo.parent / "cache").jobs[0].files


def lose(repo, content):
    [file] = [
        path for path in (repo / ".git/lfs/objects").rglob("*") if path.is_file() and path.read_bytes() == content
    ]
    file.unlink()


def without_git_lfs(monkeypatch, folder):
    folder.mkdir()
    for name in "git", "git-upload-pack", "sh":
        (folder / name).symlink_to(shutil.which(name))
    monkeypatch.setenv("PATH", str(folder))


def test_only_the_files_that_the_config_uses_are_fetched_and_only_once(repo, monkeypatch):
    lose(repo, b"PNG")
    monkeypatch.setenv("GIT_LFS_SKIP_SMUDGE", "1")  # as CI runners set it
    assert read(repo) == {"data.bin": DATA}
    lose(repo, DATA)
    assert read(repo) == {"data.bin": DATA}


def test_a_commit_of_a_folder_is_read_and_a_damaged_copy_is_fetched_again(repo):
    read(repo, source=str(repo), ref="main")
    [copy] = (repo.parent / "cache").glob("*/lfs/objects/*/*/*")
    copy.unlink()
    copy.write_bytes(bytes(len(DATA)))
    assert read(repo, source=str(repo), ref="main") == {"data.bin": DATA}


def test_a_linked_worktree_has_the_files_of_its_repo(repo):
    git(repo, "worktree", "add", "-b", "other", str(repo.parent / "linked"))
    assert read(repo, source=f"file://{repo.parent}/linked") == {"data.bin": DATA}


def test_a_file_that_was_never_uploaded_is_named_where_the_config_uses_it(repo):
    lose(repo, DATA)
    with pytest.raises(LlmgwError, match=r'training/j.yaml:\d+: "data.bin" cannot be used: it is in Git LFS.*missing'):
        read(repo)


def test_without_git_lfs_no_pointer_is_shipped(repo, monkeypatch):
    lose(repo, DATA)
    without_git_lfs(monkeypatch, repo.parent / "bin")
    with pytest.raises(LlmgwError, match="this controller has no git-lfs"):
        read(repo)


@pytest.mark.parametrize("size, message", [(len(DATA), "git lfs pull"), (2**40, "larger than the limit")])
def test_a_pointer_in_a_folder_is_refused(repo, size, message):
    pointer = git(repo, "show", "HEAD:data.bin").replace(f"size {len(DATA)}", f"size {size}")
    (repo / "data.bin").write_text(pointer + "\n")
    with pytest.raises(LlmgwError, match=message):
        read(repo, source=str(repo))


def test_the_repos_login_goes_to_its_own_lfs_server_and_to_no_other(repo):
    class Server(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200 if (file := repo / ".git" / self.path[1:].partition("?")[0]).is_file() else 404)
            self.end_headers()
            self.wfile.write(file.read_bytes() if file.is_file() else b"")

        def do_POST(self):
            self.server.logins.append(self.headers["Authorization"])
            [wanted] = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["objects"]
            oid = wanted["oid"]
            href = f"http://{self.headers['Host']}/lfs/objects/{oid[:2]}/{oid[2:4]}/{oid}"
            self.send_response(200 if self.headers["Authorization"] else 401)
            self.send_header("Content-Type", "application/vnd.git-lfs+json")
            self.end_headers()
            self.wfile.write(json.dumps({"objects": [wanted | {"actions": {"download": {"href": href}}}]}).encode())

    with HTTPServer(("127.0.0.1", 0), Server) as own, HTTPServer(("127.0.0.1", 0), Server) as other:
        for server in own, other:
            server.logins = []
            threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()

        def read_with_lfs_at(server):
            (repo / ".lfsconfig").write_text(f"[lfs]\nurl = http://127.0.0.1:{server.server_port}/lfs\n")
            commit(repo)
            git(repo, "update-server-info")
            return read(repo, source=f"http://me:{os.urandom(4).hex()}@127.0.0.1:{own.server_port}/")

        with pytest.raises(LlmgwError, match="it is in Git LFS"):
            read_with_lfs_at(other)
        assert read_with_lfs_at(own) == {"data.bin": DATA}
        own.shutdown(), other.shutdown()
    assert any(own.logins) and other.logins and not any(other.logins)
