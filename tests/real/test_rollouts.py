"""Bad commits against the real llama.cpp, with a controller, a gateway and clients."""

import json
import threading
from collections import Counter

import pytest

from tests.real.test_main_job import QUESTION, SMOL
from tests.support.client import post, talk
from tests.support.tools import eventually

pytestmark = [pytest.mark.real, pytest.mark.slow, pytest.mark.long]
NONSENSE = ["--rope-freq-base", "1"]
TURNS = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
)


def raising(when):
    """A chat template that llama.cpp accepts as it starts, and with which it answers some requests with 500."""
    return [
        "--skip-chat-parsing",
        "--chat-template",
        f"{{% if {when} %}}{{{{ raise_exception('no') }}}}{{% endif %}}{TURNS}",
    ]


def test_no_bad_commit_costs_a_client_an_answer_and_a_revert_restarts_nothing(real, workdir):
    real.policy(max_backoff="5m")
    real.cluster["gateway"]["affinity"] = False
    real.node(workdir=workdir).model("smol", source=SMOL, context_length=256, args=(good := ["--threads", "1"])).push()
    real.apply()
    old, controller, gateway = real.ready(), real.controller(), real.gateway()
    answers, done = Counter(), threading.Event()

    def ask():
        while not done.wait(0.2):
            status, body = post(gateway, talk(f"Quick: {QUESTION}", "smol", temperature=0, max_tokens=10))
            answers["right" if status == 200 and "Paris" in json.dumps(body) else json.dumps(body)] += 1

    def commit(args, event, text, **settings):
        real.profile("smol")["args"] = good + args
        real.models["smol"] |= settings
        real.push()
        print(eventually(lambda: controller.events(event, text), 300)[0]["message"])
        assert real.json("status")["health"]["level"] in ("degraded", "changing")
        real.profile("smol")["args"] = good
        controller.until("applied", real.push())
        assert real.json("status")["health"]["level"] == "healthy" and real.ready()["pid"] == old["pid"]

    client = threading.Thread(target=ask)
    client.start()
    try:
        commit(NONSENSE, "step_failed", "own question failed")
        commit(
            NONSENSE,
            "step_failed",
            f'asked "{QUESTION}"',
            checks=[{"prompt": QUESTION, "contains": "Paris", "max_tokens": 12}],
        )
        commit(raising("messages[-1].content not in ['test', 'How are you?']"), "step_failed", "got status 500")
        commit(raising("'Quick' in messages[-1].content"), "rollout_halted", "withdrawn", rollout={"soak": "10m"})
    finally:
        done.set()
        client.join()
    assert list(answers) == ["right"] and answers["right"] > 10, answers
