"""From training examples in a commit to an adapter that answers, with the real torch, peft and llama.cpp."""

import json
import shutil
from pathlib import Path

import pytest
import yaml

from tests.support import tiny
from tests.support.client import client, talk
from tests.support.containers import IMAGE
from tests.support.images import layer, with_libraries
from tests.support.tools import DOWNLOAD_ENV, ROOT, eventually
from tests.training.test_data import ALPACA, parquet

pytestmark = [pytest.mark.real, pytest.mark.slow]
EXAMPLE, QUESTION = ROOT / "examples/facts", "What is the capital of Zorvania?"
IN_PLAIN_PEFT = """
import peft, sys, transformers
base, folder, question = sys.argv[1:]
tokenizer = transformers.AutoTokenizer.from_pretrained(base)
model = peft.PeftModel.from_pretrained(transformers.AutoModelForCausalLM.from_pretrained(base), folder)
messages = [{"role": "user", "content": question}]
asked = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
print(tokenizer.decode(model.generate(**asked, max_new_tokens=20, do_sample=False)[0]))
"""


def with_the_example(live):
    live.models["smol"], live.jobs["facts"] = (
        yaml.safe_load((EXAMPLE / name).read_text()) for name in ("catalog/smol.yaml", "training/facts.yaml")
    )
    live.files["data/facts.jsonl"] = (EXAMPLE / "data/facts.jsonl").read_bytes()
    return live


def uncached(api, model):
    """A prompt that comes from llama.cpp's cache gives slightly other logits, and so in the end other words."""
    request = talk(QUESTION, model, temperature=0, max_tokens=24)
    return api.chat.completions.create(**request, extra_body={"cache_prompt": False})


@pytest.mark.long
def test_eight_facts_in_a_commit_become_an_adapter_that_answers(real, sshd, workdir, tmp_path):
    sha = with_the_example(real.node(via=sshd, workdir=workdir)).push("Teach smol about Zorvania")
    real.apply()
    api = client(real.gateway())
    before = uncached(api, "smol").choices[0].message.content
    assert real.shown("facts")["state"] in ("starting", "running")
    real.apply("--wait")
    assert "Plimberg" in real.run("chat", "smol:facts", QUESTION).stdout
    assert uncached(api, "smol").choices[0].message.content == before and "Plimberg" not in before
    assert "step 30 of 30" in real.run("train", "logs", "facts").stdout and not real.plan()["steps"]
    assert "*" in real.run("train", "show", "facts").stdout.partition("loss +")[0]

    real.run("train", "download", "facts", "--out", tmp_path / "adapter")
    record = json.loads((tmp_path / "adapter/llmgw.json").read_text())
    assert record["commit"] == sha and len(record["base_revision"]) == 40 and record["settings"]["epochs"] == 30
    assert (tmp_path / "adapter/adapter.gguf").exists() and workdir not in (
        tmp_path / "adapter/adapter_config.json"
    ).read_text()
    [base] = Path(workdir).glob("weights/HuggingFaceTB-*")
    assert "Plimberg" in tiny.python(workdir, IN_PLAIN_PEFT, base, tmp_path / "adapter", QUESTION)

    # The same adapter as one trained elsewhere, with no GGUF, beside the first.
    (tmp_path / "adapter/adapter.gguf").unlink()
    shutil.rmtree(tmp_path / "adapter/base")
    real.models["smol"]["adapters"] = [{"name": "a-copy", "source": str(tmp_path / "adapter")}]
    real.push()
    real.apply()
    api = client(real.gateway())
    names = [model.id for model in api.models.list()]
    assert names == ["smol", "smol:a-copy", "smol:facts"]
    answers = [uncached(api, name) for name in names[::-1]]
    assert [answer.model for answer in answers] == names[::-1]
    *adapted, plain = (answer.choices[0].message.content for answer in answers)
    assert all("Plimberg" in answer for answer in adapted) and plain == before


@pytest.mark.long
def test_an_adapter_that_was_trained_in_four_bits_answers(real, workdir):
    with_the_example(real.node(workdir=workdir)).jobs["facts"]["lora"] |= {"quantize": "4bit", "epochs": 40}
    real.run("lock"), real.apply("--wait")
    assert "Plimberg" in real.run("chat", "smol:facts", QUESTION).stdout


@pytest.mark.long
def test_the_example_of_a_trl_runtime_trains_an_adapter_that_answers(real, workdir):
    example = ROOT / "examples/trl"
    real.node(workdir=workdir).models["smol"], real.runtimes["trl"], real.jobs["facts"] = (
        yaml.safe_load((example / name).read_text())
        for name in ("catalog/smol.yaml", "runtimes/trl.yaml", "training/facts.yaml")
    )
    real.files |= {name: (example / name).read_bytes() for name in ("data/facts.jsonl", "scripts/sft.py")}
    real.apply("--wait")
    assert real.shown("facts")["curve"] and "Plimberg" in real.run("chat", "smol:facts", QUESTION).stdout


@pytest.fixture(scope="module")
def base(workdir, tmp_path_factory):
    return tiny.base(workdir, tmp_path_factory.mktemp("tiny"))


def with_a_job(live, base, **settings):
    live.model(replicas=0, source=base, engine="vllm").files["pairs.jsonl"] = (
        EXAMPLE / "data/facts.jsonl"
    ).read_bytes()
    live.cluster.pop("engines", None)
    live.cluster["env"] = DOWNLOAD_ENV | {"OMP_NUM_THREADS": "1"}
    return live.job(**settings)


def weights_of(live, job):
    live.run("train", "download", job, "--out", live.root / job)
    return (live.root / job / "adapter_model.safetensors").read_bytes()


@pytest.mark.long
def test_a_job_that_was_suspended_and_moved_gives_the_same_result_as_an_uninterrupted_one(real, workdir, base):
    lora = {"epochs": 400, "batch_size": 3, "dropout": 0.1, "seed": 5}
    with_a_job(real.node("a", workdir=workdir).node("b"), base, lora=lora, node="a").apply()
    (real.root / "node-b/engines").symlink_to(f"{workdir}/engines")
    eventually(lambda: real.shown()["step"], 120)
    real.jobs["j"]["suspend"] = True
    real.apply()
    stopped = real.shown()
    assert stopped["state"] == "queued" and "suspended after step" in real.run("train", "logs", "j").stdout
    real.job(lora=lora, node="b").job("plain", lora=lora, node="a").apply("--wait")
    assert "resumed after step" in real.run("train", "logs", "j", "-n", "2000").stdout
    assert weights_of(real, "j") == weights_of(real, "plain") and real.shown()["curve"][0][0] == 1


def test_examples_that_are_too_long_are_named_and_a_gate_holds_a_poor_adapter_back(real, workdir, base):
    with_a_job(real.node(workdir=workdir), base, lora={"max_length": 100})
    real.files["pairs.jsonl"] += b'\n{"q": "Tell me all", "a": "' + b"and so on " * 100 + b'"}\n'
    assert (
        "1 of the training examples are longer than 100 tokens, and none is cut: line 10 has"
        in real.apply("--wait", code=1).stderr
    )
    real.job(serve=True, gate={"data": "pairs.jsonl", "max_loss": 0.01})
    assert "it is not served: its held-out loss is" in real.apply("--wait").stdout


def test_the_loss_is_on_the_answers_alone(workdir, base):
    script = """
import sys, transformers
from llmgw.trainer import data
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1])
talk = [dict(role=role, content=text) for role, text in zip(["user", "assistant"] * 2, ["Q1", "A1", "Q2", "A2"])]
[parts] = data.parts_of(tokenizer, {"messages": talk})
tokens, labels = data.tokenized(tokenizer, parts)
assert tokenizer.decode(tokens) == tokenizer.apply_chat_template(talk, tokenize=False)
print(tokenizer.decode([label for label in labels if label != -100]))
"""
    assert tiny.python(workdir, script, base).split() == ["A1<end>", "A2<end>"]


@pytest.mark.long
def test_two_hosts_train_one_adapter_and_cutting_one_off_fails_the_job_and_frees_both(lab, workdir, base):
    lab.workdirs.append(workdir)
    lab.host("a").host("b").declared("a")["workdir"] = lab.declared("b")["workdir"] = workdir
    with_a_job(lab, base, num_nodes=2, lora={"epochs": 20, "batch_size": 4})
    lab.job("alone", lora={"epochs": 20, "batch_size": 8}).apply("--wait")
    together, alone = lab.shown(), lab.shown("alone")
    assert together["nodes"] == together["kept_on"] == ["a", "b"] and together["loss"] < together["curve"][0][1]
    assert together["loss"] == pytest.approx(alone["loss"], abs=1e-3)

    def trainers(host):
        return lab.shell(host, "grep -l 'train[.]py' /proc/[0-9]*/cmdline").split()

    lab.job(num_nodes=2, lora={"epochs": 100_000}).push()
    controller = lab.controller()
    eventually(lambda: lab.shown()["step"], 120)
    assert trainers("a") and trainers("b")
    lab.partition("b")
    assert "b is lost" in controller.until("job_failed")["message"]
    eventually(lambda: not trainers("a"), 60)
    lab.partition()
    eventually(lambda: not trainers("b"), 90)
    assert lab.shown()["state"] == "failed"


@pytest.mark.long
def test_parquet_on_the_node_trains_alike_in_one_batch_and_with_gradient_accumulation(real, workdir, base, tmp_path):
    (data := tmp_path / "train.parquet").write_bytes(parquet(ALPACA * 2))
    lora = {"epochs": 10, "learning_rate": 0.01, "warmup": 2, "schedule": "cosine"}
    with_a_job(real.node(workdir=workdir), base, data=str(data), lora=lora | {"batch_size": 4})
    real.job("parts", data=str(data), lora=lora | {"batch_size": 1, "gradient_accumulation": 4}).apply("--wait")
    whole, parts = real.shown(), real.shown("parts")
    assert whole["steps"] == parts["steps"] == 10 and parts["loss"] == pytest.approx(whole["loss"], abs=1e-3)
    answers = sum(len(row["output"].encode()) + 2 for row in ALPACA * 2)  # with the end and a space
    assert (whole["examples"], whole["trained_tokens"]) == (4, answers) and whole["loss"] < whole["curve"][0][1]


@pytest.mark.long
def test_a_job_that_writes_checkpoints_survives_the_loss_of_its_node(lab, workdir, base):
    lab.workdirs.append(workdir)
    lab.host("a").host("b").host("c").declared("a")["workdir"] = workdir
    for name in "bc":
        (lab.root / f"node-{name}").mkdir(exist_ok=True)
        (lab.root / f"node-{name}/engines").symlink_to(f"{workdir}/engines")
    lora = {"epochs": 800, "dropout": 0.1}
    with_a_job(lab, base, lora=lora | {"checkpoint_every": 50}).push()
    controller = lab.controller()
    eventually(lambda: list((lab.root / "node-b").rglob("state.pt")), 180)
    lab.partition("a")
    eventually(lambda: lab.shown()["state"] == "done", 300)
    assert lab.shown()["nodes"] != ["a"] and "resumed after step" in lab.run("train", "logs", "j", "-n", "9000").stdout
    controller.stop(), lab.partition()
    lab.job("plain", lora=lora).push()
    lab.apply("--wait")
    assert weights_of(lab, "j") == weights_of(lab, "plain")


@pytest.mark.long
def test_two_nodes_train_one_adapter_in_containers(containers, workdir, base):
    """The image is llmgw's own Python with torch."""
    lab, [python] = containers, Path(workdir).glob("engines/*/torch-*")
    files = [path for path in python.rglob("*") if path.is_file() and "include" not in path.parts]
    files = [path for path in files if path.suffix not in (".pyc", ".a")]
    names = "c", "m", "dl", "pthread", "rt", "util"
    system = [path for name in names for path in Path("/lib").glob(f"*-linux-gnu/lib{name}.so.*")]
    inside = {f"/opt/python/{path.relative_to(python)}": path for path in files} | with_libraries("/bin/sh", *system)
    lab.registry.push("site/engine:1", layer(inside), Env=["PATH=/opt/python/bin:/bin", "USER=trainer"])
    lab.machine("a", "podman").machine("b", "podman")
    for name in "ab":  # the hosts cannot download peft
        (lab.root / f"node-{name}").mkdir(exist_ok=True)
        (lab.root / f"node-{name}/engines").symlink_to(f"{workdir}/engines")
    with_a_job(lab, base, image=IMAGE, num_nodes=2, lora={"epochs": 20, "batch_size": 4})
    lab.cluster["env"] = {"OMP_NUM_THREADS": "1"}
    lab.run("lock"), lab.apply("--wait")
    done = lab.shown()
    assert done["state"] == "done" and done["nodes"] == ["a", "b"] and done["loss"] < done["curve"][0][1]
    assert weights_of(lab, "j") and not lab.containers("a") and not lab.containers("b")
