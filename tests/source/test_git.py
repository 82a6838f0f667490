import subprocess
import tempfile
import threading
from base64 import b64encode
from contextlib import suppress
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from llmgw.model.errors import LlmgwError
from llmgw.source.origin import Origin
from tests.support.faults import DAMAGE, make_a_folder
from tests.support.tools import commit, git, program, write_tree


def cluster(name):
    return f"version: 1\nname: {name}\nnodes: [{{name: a}}]\n"


@pytest.fixture
def repo(tmp_path):
    commit(
        write_tree(tmp_path / "repo", {"cluster.yaml": cluster("first"), "sites/b/cluster.yaml": cluster("nested")}),
        "Begin",
    )
    return tmp_path / "repo"


@pytest.fixture
def read(tmp_path, repo):
    return lambda ref=None, path="", source=f"file://{repo}": Origin(source, ref, path).read(tmp_path / "cache")


def test_a_url_is_read_at_its_commit_and_a_folder_as_it_is_on_disk(repo, read):
    write_tree(repo, {"cluster.yaml": cluster("edited")})
    from_url, from_disk = read(), read(source=str(repo))
    assert (from_url.name, from_url.commit.sha, from_url.commit.subject) == (
        "first",
        git(repo, "rev-parse", "HEAD"),
        "Begin",
    )
    assert (from_disk.name, from_disk.commit.dirty) == ("edited", True)


def test_a_ref_is_a_branch_a_tag_or_a_commit_and_a_path_a_folder(repo, read):
    first = git(repo, "rev-parse", "HEAD")
    git(repo, "tag", "-a", "-m", "one", "v1")
    git(repo, "checkout", "-b", "next")
    commit(write_tree(repo, {"cluster.yaml": cluster("second")}))
    git(repo, "tag", "main")  # a tag may not hijack the branch
    assert [read(ref).name for ref in (None, "next", "main", "v1", first, first[:8])] == ["second"] * 2 + ["first"] * 4
    assert read(path="sites/b").name == "nested"


def test_a_force_push_is_followed(repo, read):
    read()
    write_tree(repo, {"cluster.yaml": cluster("rewritten")})
    git(repo, "commit", "-a", "--amend", "-m", "Rewrite")
    assert read().name == "rewritten"


@pytest.mark.parametrize("damage", ["refs/heads/main.lock", "HEAD", "config", "objects"])
def test_a_damaged_cache_is_cloned_again(tmp_path, repo, read, damage):
    read()
    [clone] = [path for path in (tmp_path / "cache").iterdir() if not path.suffix]
    for path in [p for p in (clone / "objects").rglob("*") if p.is_file()] if damage == "objects" else [clone / damage]:
        path.unlink(missing_ok=True)
        path.write_text("[damaged")
    commit(write_tree(repo, {"cluster.yaml": cluster("second")}))
    assert read().name == "second"


@pytest.mark.parametrize("damage", ["gone", "edited", "added", "unreadable", "no checksum"])
def test_a_damaged_checkout_is_never_read_as_the_commit(tmp_path, repo, read, damage):
    model = "name: {}\nsource: /m.gguf\nprofiles: [{{name: p, engine: llamacpp}}]\n"
    commit(write_tree(repo, {"catalog/m.yaml": model.format("m")}))
    before = read()
    [path] = (tmp_path / "cache").glob("*.trees/*/catalog/m.yaml")
    match damage:
        case "edited" | "added":
            path.with_stem("m" if damage == "edited" else "n").write_text(model.format("n"))
        case "no checksum":  # as an earlier release left it
            next((tmp_path / "cache").glob("*.trees/*.sha256")).unlink()
        case _:
            DAMAGE[damage](path)
    assert read() == before and [model.name for model in before.models] == ["m"]


@pytest.mark.parametrize("pattern", ["*.lock", "*.trees/*.sha256"])
def test_a_folder_in_place_of_a_file_of_the_cache_is_replaced(tmp_path, read, pattern):
    before = read()
    make_a_folder(next((tmp_path / "cache").glob(pattern)))
    assert read() == before


def test_a_cache_that_cannot_be_used_is_named(tmp_path, read):
    read()
    make_a_folder(lock := next((tmp_path / "cache").glob("*.lock")))
    (lock / "inside").touch()
    with pytest.raises(LlmgwError, match=f"{lock}: Is a directory"):
        read()


def test_a_clone_whose_files_are_damaged_is_replaced_though_the_remote_has_nothing_new(tmp_path, repo, read):
    read()
    blob = git(repo, "rev-parse", "HEAD:cluster.yaml")
    next((tmp_path / "cache").glob(f"*/objects/{blob[:2]}/{blob[2:]}")).unlink()
    next((tmp_path / "cache").glob("*.trees/*/cluster.yaml")).unlink()
    with suppress(LlmgwError):
        read()
    assert read().name == "first"


@pytest.mark.parametrize(
    "where, message",
    [
        ({"ref": "mian"}, 'did you mean "main"'),
        ({"ref": "--upload-pack=touch"}, "is not a branch"),
        ({"path": "nowhere"}, "is not a folder of"),
        ({"path": "../.."}, "leads outside"),
        ({"path": "sites"}, "no such file"),
        ({"source": "file:///nowhere"}, "cannot be fetched"),
        ({"source": "nowhere"}, "neither a folder nor a git URL"),
    ],
)
def test_what_cannot_be_read_is_reported(read, where, message):
    with pytest.raises(LlmgwError, match=message):
        read(**where)


def test_a_committed_link_may_not_leave_the_repo(repo, read):
    (repo / "catalog").symlink_to("/etc")
    commit(repo)
    with pytest.raises(LlmgwError, match="outside the repo"):
        read()


def test_a_catalog_that_is_a_submodule_does_not_read_as_empty(repo, read):
    git(repo, "update-index", "--add", "--cacheinfo", f"160000,{git(repo, 'rev-parse', 'HEAD')},catalog")
    git(repo, "commit", "-m", "Add a submodule")
    with pytest.raises(LlmgwError, match="catalog: it cannot be listed"):
        read()


def test_a_token_in_the_url_reaches_the_server_and_no_command_line_message_or_file(tmp_path, repo, read, monkeypatch):
    class Private(SimpleHTTPRequestHandler):
        def do_GET(self):
            if self.headers["Authorization"] == "Basic " + b64encode(b"ci:t0ken").decode():
                return super().do_GET()
            self.send_response(401)
            self.send_header("WWW-Authenticate", "Basic")
            return self.end_headers()

    commands, popen = [], subprocess.Popen.__init__
    monkeypatch.setattr(
        subprocess.Popen, "__init__", lambda self, args, **k: commands.append(args) or popen(self, args, **k)
    )
    git(repo, "update-server-info")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Private, directory=repo)) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        assert read(source=f"http://ci:t0ken@127.0.0.1:{server.server_port}/.git").name == "first"
        with pytest.raises(LlmgwError) as caught:
            read(source=f"http://ci:t0ken-old@127.0.0.1:{server.server_port}/.git")
        server.shutdown()
    stored = b"".join(path.read_bytes() for path in (tmp_path / "cache").rglob("*") if path.is_file())
    assert "t0ken" not in f"{caught.value} {commands} {stored}" and any("fetch" in args for args in commands)


def test_an_openpgp_signature_counts_only_if_its_key_is_listed(tmp_path, repo, monkeypatch):
    def gpg(*args):
        return subprocess.run([program("gpg"), "--batch", *args], capture_output=True, check=True).stdout

    with tempfile.TemporaryDirectory() as home:  # a short path, for the socket of gpg's agent
        monkeypatch.setenv("GNUPGHOME", home)
        for name in "listed", "own":
            gpg("--passphrase", "", "--quick-generate-key", f"{name}@example.org", "ed25519")
        (tmp_path / "signers").write_bytes(gpg("--armor", "--export", "listed@example.org"))
        origin = Origin(f"file://{repo}", signers=str(tmp_path / "signers"))
        try:
            git(repo, "commit", "--allow-empty", "-Slisted@example.org", "-m", "Listed")
            assert origin.read(tmp_path / "cache").commit.subject == "Listed"
            git(repo, "commit", "--allow-empty", "-Sown@example.org", "-m", "In the user's keyring")
            with pytest.raises(LlmgwError, match="is not signed by a key in"):
                origin.read(tmp_path / "cache")
        finally:
            subprocess.run(["gpgconf", "--kill", "all"], check=False)
