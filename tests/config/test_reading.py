import os

import pytest

from llmgw.config import files, tree
from llmgw.config.load import load
from llmgw.config.problems import ConfigError
from llmgw.model.gpus import GpuRequirement
from llmgw.model.secret import Secret
from tests.support.tools import write_tree

CLUSTER = "version: 1\nname: lab\nnodes:\n  - name: a\n"
MODEL = "name: m\nsource: hf://org/repo\nprofiles:\n  - name: p\n    engine: vllm\n"


@pytest.fixture
def read(tmp_path):
    def reading(model=MODEL, cluster=CLUSTER, **more):
        return load(write_tree(tmp_path / "repo", {"cluster.yaml": cluster, "catalog/m.yaml": model, **more}))

    return reading


@pytest.fixture
def refusal(read):
    def refusing(*args, **more):
        with pytest.raises(ConfigError) as caught:
            read(*args, **more)
        return str(caught.value)

    return refusing


def test_an_error_has_file_line_the_line_itself_and_a_guess(refusal):
    assert refusal(MODEL + "    gpus_per_nod: 2\n") == (
        'error: catalog/m.yaml:6: no setting named "gpus_per_nod"\n'
        "    6 |     gpus_per_nod: 2\n"
        '  did you mean "gpus_per_node"?'
    )


def test_all_errors_are_reported_at_once(refusal):
    model = MODEL.replace("vllm", "vlm") + "replica: 2\n"
    said = refusal(model, CLUSTER + "  - name: a\n", **{"catalog/x/n.yml": "name: [\n", "catalog/z.yaml": MODEL})
    for expected in (
        'mean "vllm"',
        'mean "replicas"',
        "cluster.yaml:5",
        "x/n.yml",
        "already names a model, at catalog/m.yaml:1",
    ):
        assert expected in said
    assert said.endswith("5 errors")


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("\n", "\r\n"),
        lambda text: f"---\n# nothing\n---\n{text}...\n---\n",
        lambda text: text.rstrip(),
    ],
    ids=["BOM", "UTF-16", "CRLF", "empty documents", "no last newline"],
)
def test_a_file_reads_the_same_however_it_was_saved(read, saved):
    assert read(saved(MODEL), saved(CLUSTER)) == read()


def test_anchors_and_merge_keys_work_and_the_own_key_wins(read):
    model = "x-base: &base {engine: vllm, gpu: {}, priority: 1}\nname: m\nsource: /w\nprofiles:\n"
    high, low = (
        read(model + "  - {<<: *base, name: low}\n  - {priority: 2, <<: *base, name: high}\n").models[0].profiles
    )
    assert (high.name, high.priority, low.priority, low.need) == ("high", 2, 1, GpuRequirement())


@pytest.mark.parametrize("text", ["on", "no", "010", "3.10", "1e3", "true", "0x1F", "12:30", "2026-01-01"])
def test_where_text_is_meant_it_is_kept_as_written(read, text):
    desired = read(
        MODEL + f"    args:\n      - {text}\n    env:\n      A: {text}\n", CLUSTER + f"    labels:\n      no: {text}\n"
    )
    profile = desired.models[0].profiles[0]
    assert (profile.args, profile.env, desired.nodes[0].labels) == ((text,), {"A": text}, {"no": text})


def test_where_a_number_or_a_truth_is_meant_it_is_one(read):
    desired = read(MODEL + "    gpu: {min_memory_gb: 2e-4}\n    gpu_memory_mib: 20_000\n", CLUSTER + "    local: yes\n")
    profile = desired.models[0].profiles[0]
    assert (profile.need.min_memory_gb, profile.share_mib, desired.nodes[0].local) == (0.0002, 20000, True)


def test_an_empty_need_is_any_gpu_and_never_the_cpu(read):
    assert read(MODEL + "    gpu:\n      # min_memory_gb: 8\n").models[0].profiles[0].need == GpuRequirement()


@pytest.mark.parametrize(
    "added, line, said",
    [
        ("name: again\n", 6, "set twice; the first is on line 1"),
        ("replicas: 010\n", 6, "leading zero"),
        ('replicas: "2"\n', 6, "without quotes"),
        ("replicas:\n", 6, "has no value"),
        ("replicas: -1\n", 6, "at least 0"),
        ("replicas: {min: 3, max: 2}\n", 6, 'more than "max"'),
        ("gpu: {}\n", 6, 'indent it under "profiles"'),
        ("priority:\N{NO-BREAK SPACE}1\nreplicas: 2\n", 6, "no-break space"),
        ("\tpriority: 1\n", 6, "not tabs"),
        ("<<<<<<< HEAD\npriority: 1\n", 6, "merge conflict"),
        ("priority: !!python/object/apply:os.system [id]\n", 6, "is not supported"),
        ("priority: *nowhere\n", 6, "no anchor"),
        ("x-loop: &loop [*loop]\n", 6, "no anchor"),
        ("priority: 1\x00\n", 6, "not YAML"),
        ("comfyui: {}\n", 6, "engine is comfyui"),
        ("  - {name: p, engine: vllm}\n", 6, "already names a profile"),
        ("    gpu: {}\n    gpu_class: a100-80g\n", 7, "not both"),
        ("    gpu: {min_compute_capability: 80}\n", 6, "with its dot"),
        ("    gpu_class: A100\n", 6, "a100-80g"),
        ("    gpu_memory_mib: 2000\n", 6, "runs on the CPU"),
        ("    gpu: {}\n    gpu_memory_mib: 20GB\n", 7, "no unit"),
        ("    comfyui: {}\n", 6, "do nothing for the engine vllm"),
        ("    source: org/repo\n", 6, "hf://org/repo"),
        ("    source: hf://org/../etc\n", 6, "not of the form"),
        ("    args: --enforce-eager\n", 6, "a list"),
        ("    args: [--seed 1]\n", 6, "[--seed, 1]"),
        ("    env: {CUDA_VISIBLE_DEVICES: 0}\n", 6, "gpus.exclude"),
        ("    env: {A=B: c}\n", 6, "not a valid key"),
        ("    env: {A: {env: B, file: c}}\n", 6, "one of env and file"),
        ("    env: {A: {file: ../token}}\n", 6, "outside the repo"),
    ],
)
def test_a_mistake_is_refused_with_its_line_and_cause(refusal, added, line, said):
    message = refusal(MODEL + added)
    assert message.startswith(f"error: catalog/m.yaml:{line}: ") and said in message


@pytest.mark.parametrize(
    "added, said",
    [
        ("    state: drain\n", 'did you mean "drained"'),
        ("    host: ops@cuda01\n", "under ssh"),
        ("    host: -oProxyCommand=x\n", "a host is"),
        ("    local: true\n    host: x\n", "a local node has no"),
        ("    workdir: llmgw\n", 'begins with "/"'),
        ("policy: {lost_after: 120}\n", "has a unit"),
        ("engines: {llama.cpp: {}}\n", 'did you mean "llamacpp"'),
        ("engines: {vllm: {version: 1, command: [x]}}\n", "instead of installing"),
        ("---\nname: second\n", "one document"),
    ],
)
def test_a_mistake_in_the_cluster_is_refused(refusal, added, said):
    assert said in refusal(cluster=CLUSTER + added)


@pytest.mark.parametrize(
    "name", ['"../x"', '"-rf"', '"a b"', '"a\\n"', '"a\\nb"', "p@x", '"a:b"', '""', "x" * 64, '".x"']
)
def test_no_name_can_become_a_path_a_flag_or_a_line(refusal, name):
    assert refusal(MODEL.replace("name: p", f"name: {name}"), CLUSTER.replace("lab", name)).count("a name has") == 2


def test_a_secret_written_out_is_refused_and_not_repeated(refusal, read):
    said = refusal(cluster=CLUSTER + "env: {HF_TOKEN: hf_abc123}\n")
    assert "{env: HF_TOKEN}" in said and "hf_abc123" not in said
    assert read(cluster=CLUSTER + "env: {HF_TOKEN: {env: T}}\n").nodes[0].env == {"HF_TOKEN": Secret(env="T")}


def test_another_encoding_is_named_with_its_line(refusal):
    assert "m.yaml:6: the file is not UTF-8" in refusal((MODEL + "# caf\xe9\n").encode("cp1252"))


def test_a_nodes_settings_override_the_clusters_key_by_key(read):
    own = "    ssh: {port: 2}\n    env: {B: node}\n    engines: {vllm: {command: [x]}}\n"
    [node] = read(
        cluster=CLUSTER + own + "ssh: {user: ops, port: 1}\nenv: {A: a, B: b}\nengines: {vllm: {version: 1.10}}\n"
    ).nodes
    assert (node.ssh.user, node.ssh.port, node.env) == ("ops", 2, {"A": "a", "B": "node"})
    assert (node.engines["vllm"].command, node.engines["vllm"].version) == (("x",), None)


LAUGHS = "x-0: &a0 [x, x]\n" + "".join(f"x-{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 20))
DEEP_BY_ALIAS = "x-0: &a0 [x]\n" + "".join(f"x-{n}: &a{n} [*a{n - 1}]\n" for n in range(1, 2000))


@pytest.mark.parametrize(
    "text, said",
    [
        (LAUGHS, f"{tree.MAX_VALUES} values"),
        ("x-a: &a " + "x" * 2**20 + "\nx-b: [" + "*a," * 100 + "]", "32 MiB"),
        ("x-a: " + "[" * 100_000, "nested deeper"),
        (DEEP_BY_ALIAS, "nested deeper"),
        ("#" * (files.MAX_FILE_BYTES + 1), "limit of 4 MiB"),
    ],
    ids=["aliases", "long aliases", "nesting", "nesting by alias", "size"],
)
def test_input_past_a_limit_is_refused(refusal, text, said):
    assert said in refusal(text)


@pytest.mark.parametrize(
    "target, said",
    [("../../outside.yaml", "outside the repo"), ("../..", "outside the repo"), ("gone", "No such file")],
)
def test_a_link_may_not_leave_the_repo_or_lead_nowhere(tmp_path, read, refusal, target, said):
    read()
    (tmp_path / "outside.yaml").write_text("name: private\n")
    (tmp_path / "repo/catalog/link.yaml").symlink_to(target)
    message = refusal()
    assert said in message and "private" not in message


def test_links_inside_the_repo_are_followed_once_and_hidden_files_are_not_read(tmp_path, read):
    read(**{"shared/n.yaml": MODEL.replace("name: m", "name: n"), "catalog/.#m.yaml": "["})
    (tmp_path / "repo/catalog/shared").symlink_to("../shared")
    (tmp_path / "repo/catalog/loop").symlink_to(".")
    assert list(read().model_named) == ["m", "n"]


def test_a_pipe_is_refused_and_not_waited_for(tmp_path, read, refusal):
    read()
    os.mkfifo(tmp_path / "repo/catalog/pipe.yaml")
    assert "not a file" in refusal()
