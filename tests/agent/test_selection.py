import json

import pytest

from llmgw.agent.prepare.hub import HubFile
from llmgw.agent.prepare.selection import choose
from llmgw.protocol.errors import Refusal


def index(*names):
    return {"weight_map": {f"tensor{at}": name for at, name in enumerate(names)}}


def chosen(names, file=None, parts=("weights", "projector"), **contents):
    """A name that ends in * is to be chosen, and one that begins with ~ is a small file. Returns the engine's path."""
    files = [HubFile(name.strip("~*"), 1 if name[0] == "~" else 100, "") for name in names.split()]

    def read(item):
        return json.dumps(contents.get(item.path.partition(".")[0].replace("/", "_"))).encode()

    found, path = choose(files, "org/repo", file, read, parts)
    assert {item.path for item in found} == {name.strip("~*") for name in names.split() if name[-1] == "*"}
    return path


@pytest.mark.parametrize(
    "names",
    [
        "config.json* model.safetensors* consolidated.safetensors pytorch_model.bin README.md",
        "config.json* pytorch_model.bin* onnx/config.json 1_Pooling/config.json* ~colbert_linear.pt*",
        "model.safetensors* model.fp32-00001-of-00002.safetensors model.fp32-00002-of-00002.safetensors",
        "model.safetensors* ~value_head.safetensors* ~training_args.bin ~scheduler.pt checkpoint-9/config.json",
        "pytorch_model.bin* source.spm* target.spm* bpe.codes* tokenizer.model.v3* tf_model.h5",
        "adapter_model.bin* adapter_config.json*",
        "pytorch_model.bin* ~head.safetensors*",
        "model.safetensors* speech-lora/adapter_config.json* speech-lora/adapter_model.safetensors*",
    ],
)
def test_one_copy_of_the_tensors_is_chosen_with_all_that_a_loader_reads_beside_it(names):
    assert chosen(names) == ""


def test_the_folders_that_modules_json_names_come_with_their_weights():
    names = "modules.json* model.safetensors* 2_Dense/config.json* 2_Dense/model.safetensors* 2_Dense/pytorch_model.bin"
    chosen(names + " other/model.safetensors", modules=[{"path": ""}, {"path": "2_Dense"}, {"path": "../x"}, 7])


def test_every_file_that_the_index_names_is_chosen():
    names = "model.safetensors.index.json* model-00001-of-00001.safetensors* mtp.safetensors* consolidated.safetensors"
    chosen(names, model=index("model-00001-of-00001.safetensors", "mtp.safetensors"))


@pytest.mark.parametrize("content", [index("model-00001-of-00002.safetensors"), [], {"weight_map": 1}])
def test_a_stale_or_malformed_index_is_left_out(content):
    chosen("model.safetensors.index.json model.safetensors*", model=content)


def test_a_diffusers_pipeline_comes_with_its_components():
    names = (
        "model_index.json* unet/config.json* unet/diffusion_pytorch_model.safetensors* text_encoder/model.safetensors*"
    )
    names += " unet/diffusion_pytorch_model.fp16.safetensors spare/model.safetensors"
    chosen(names, model_index={"_class_name": "Pipeline", "unet": [], "text_encoder": []})


def test_a_folder_with_another_model_is_a_component_and_one_with_the_same_is_a_copy():
    names = "config.json* model.safetensors* codec/config.json* codec/model.safetensors* int4/config.json*"
    kinds = {"config": "tts", "codec_config": "codec", "int4_config": "tts"}
    chosen(names + " int4/model.safetensors", **{name: {"model_type": kind} for name, kind in kinds.items()})


def test_an_engine_gets_the_part_that_it_reads():
    chosen("params.json* consolidated.safetensors* model.safetensors", parts=["mistral"])
    chosen("model_index.json base.ckpt* refiner.safetensors", parts=["file:base.ckpt"])


def test_a_source_may_name_a_folder_or_any_shard():
    assert chosen("a/model.safetensors* a/config.json* b/model.safetensors", "a") == "a"
    names = "q4-00001-of-00002.gguf* q4-00002-of-00002.gguf* q8.gguf"
    assert chosen(names, "q4-00002-of-00002.gguf") == "q4-00001-of-00002.gguf"


@pytest.mark.parametrize(
    "tag, names",
    [
        ("q4_k_m", "m-Q4_K_M.gguf* m-IQ4_K_M.gguf m-UD-Q4_K_M.gguf"),
        ("Q4_K_XL", "m-UD-Q4_K_XL.gguf* m-Q4_K_M.gguf"),
        ("F16", "m.f16.gguf* m.bf16.gguf mmproj-F16.gguf*"),
        ("Q4_K_M", "m-q4_k_m.gguf* m-q4_k_m-00001-of-00002.gguf m-q4_k_m-00002-of-00002.gguf"),
        ("Q8_0", "m-Q8_0.gguf* mtp-m-Q8_0.gguf mmproj-F16.gguf*"),
        ("Q4_0", "m-Q4_0.gguf* m-Q4_0_4_4.gguf"),
        ("Q8_0", "Q8_0/m-Q8_0-00001-of-00002.gguf* Q8_0/m-Q8_0-00002-of-00002.gguf* mmproj-BF16.gguf*"),
    ],
)
def test_a_tag_picks_its_quantization(tag, names):
    assert chosen(names, f":{tag}") == names.split()[0].strip("*")


@pytest.mark.parametrize(
    "names",
    [
        "vl-Q8_0.gguf* mmproj-F16.gguf* mmproj-BF16.gguf mmproj-F32.gguf imatrix.gguf",
        "vl-Q8_0.gguf* vl.mmproj-Q8_0.gguf*",
        "a-Q8_0.gguf* b-Q8_0.gguf mmproj-a-f32.gguf* mmproj-b-f16.gguf",
        "text-Q8_0.gguf* vl-Q8_0.gguf mmproj-vl-f16.gguf",
        "ggml-model-Q4_K_M.gguf* Model-7.6B-F16.gguf mmproj-model-f16.gguf*",
        "m.gguf* m-00001-of-00002.gguf m-00002-of-00002.gguf",
        "a/m.gguf* a/mmproj.gguf* b/n.gguf b/mmproj-f16.gguf",
    ],
)
def test_a_model_gets_its_own_projector_and_no_other_models(names):
    chosen(names, names.split()[0].strip("*"))


def test_the_only_model_of_a_repo_needs_no_name():
    assert chosen("vl-Q8_0.gguf* mmproj-F16.gguf* imatrix_unsloth.gguf") == "vl-Q8_0.gguf"


@pytest.mark.parametrize("file, cause", [(None, "several GGUF files"), (":Q5_K_M", "no GGUF file that is Q5_K_M")])
def test_of_several_quantizations_one_that_exists_must_be_named(file, cause):
    with pytest.raises(Refusal, match=rf"{cause}; name one as hf://org/repo/FILE: q4.gguf, q8.gguf"):
        chosen("q4.gguf q8.gguf", file)
