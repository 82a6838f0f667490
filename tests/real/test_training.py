"""From training examples in a commit to an adapter that answers, with the real torch, peft and llama.cpp."""

import json
import shutil
from pathlib import Path

import pytest
import yaml

from tests.support import tiny
from tests.support.client import client, talk
from tests.support.tools import DOWNLOAD_ENV, ROOT, eventually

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


@pytest.mark.long
def test_eight_facts_in_a_commit_become_an_adapter_that_answers(real, sshd, workdir, tmp_path):
    sha = with_the_example(real.node(via=sshd, workdir=workdir)).push("Teach smol about Zorvania")
    real.apply()
    before = real.run("chat", "smol", QUESTION, "--max-tokens", "24").stdout
    assert real.shown("facts")["state"] in ("starting", "running")
    real.apply("--wait")
    assert "Plimberg" in real.run("chat", "smol:facts", QUESTION).stdout
    assert real.run("chat", "smol", QUESTION, "--max-tokens", "24").stdout == before and "Plimberg" not in before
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
    answers = [
        api.chat.completions.create(**talk(QUESTION, name, temperature=0, max_tokens=24)) for name in names[::-1]
    ]
    assert [answer.model for answer in answers] == names[::-1]
    *adapted, plain = (answer.choices[0].message.content for answer in answers)
    assert all("Plimberg" in answer for answer in adapted) and plain == before.removesuffix("\n")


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
    script = f"""
import runpy, sys, transformers
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1])
talk = [dict(role=role, content=text) for role, text in zip(["user", "assistant"] * 2, ["Q1", "A1", "Q2", "A2"])]
tokens, labels = runpy.run_path("{ROOT}/llmgw/trainer/lora.py")["tokenized"](tokenizer, talk)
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
