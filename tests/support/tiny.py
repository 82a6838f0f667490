"""A model small enough to train in seconds: a token for each byte, and two thin layers of random weights."""

import os
import subprocess
from pathlib import Path

from tests.support.live import Live
from tests.support.tools import DOWNLOAD_ENV, ROOT

MAKE = r"""
import os, sys, tokenizers, torch, transformers
folder, marks = sys.argv[1] if sys.argv[1:] else os.environ["LLMGW_OUTPUT_DIR"], tokenizers.pre_tokenizers.ByteLevel
letters = tokenizers.Tokenizer(tokenizers.models.BPE({c: at for at, c in enumerate(sorted(marks.alphabet()))}, []))
letters.pre_tokenizer, letters.decoder = marks(add_prefix_space=False), tokenizers.decoders.ByteLevel()
tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=letters, eos_token="<end>")
turns = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<end> {% endfor %}"
tokenizer.chat_template = turns + "{% if add_generation_prompt %}a:{% endif %}"
torch.manual_seed(0)
sizes = dict(hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2)
transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=len(tokenizer), **sizes)).save_pretrained(folder)
tokenizer.save_pretrained(folder)
"""


def base(workdir, folder):
    """Makes the base model with a job, which also fills the workdir for hosts that cannot download."""
    with Live(folder) as live:
        live.cluster |= {"engines": {}, "env": DOWNLOAD_ENV}
        live.node(workdir=workdir).runtime(torch=True, command=["python", "-c", MAKE])
        live.job(runtime="r").apply("--wait")
        live.run("train", "download", "j", "--out", folder / "base")
    return str(folder / "base")


def python(workdir, script, *args):
    """Runs in the Python that llmgw installed, with peft."""
    [engines] = Path(workdir, "engines").iterdir()
    [program] = engines.glob("torch-*/bin/python")
    path = ":".join(map(str, [ROOT, *engines.glob("peft-*"), *engines.glob("accelerate-*")]))
    return subprocess.check_output([program, "-c", script, *args], env=os.environ | {"PYTHONPATH": path}, text=True)
