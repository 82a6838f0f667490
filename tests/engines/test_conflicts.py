"""What the lock file knows to be impossible is reported before anything is downloaded."""

import json

import pytest

from tests.support import shapes
from tests.support.offline import H100, T4

GEMMA = shapes.GEMMA_2_2B


@pytest.mark.parametrize(
    "config, profile, message",
    [
        (GEMMA, {"context_length": 32768}, "32768 tokens is more than the model's limit of 8192"),
        (GEMMA, {"args": ["--max-model-len", "32768"]}, "limit of 8192"),
        (GEMMA, {"args": ["--max-model-len", "32K"]}, "32768 tokens is more"),
        (GEMMA, {"context_length": 9000, "env": {"VLLM_ALLOW_LONG_MAX_MODEL_LEN": "0"}}, "limit of 8192"),
        (shapes.VICUNA_16K, {"context_length": 16385}, "limit of 16384"),
        (GEMMA, {"args": ["--dtype=half"]}, "refuses float16 for gemma2"),
        (shapes.QWEN_2_5_1_5B, {"gpus_per_node": 8}, "cannot be split over 8 GPUs; set tp: 4"),
        (GEMMA | {"num_hidden_layers": 2}, {"gpus_per_node": 4, "tp": 1}, "2 layers cannot fill 4 pipeline stages"),
    ],
)
def test_lock_validate_and_plan_report_it_with_its_line_and_nothing_starts(
    site, locked, capsys, config, profile, message
):
    site.node("big", *[H100] * 8)
    locked(config, code=1, **profile)
    assert message in capsys.readouterr().err
    assert site.cli("validate") == 0 and message in capsys.readouterr().err
    plan = site.plan()
    assert not plan.steps and message in plan.wait("m", "no_fit").reason and site.cli("plan", "--strict") == 3
    file, line, _ = plan.warnings[0].split(":", 2)
    text = (site.folder / file).read_text().splitlines()[int(line) - 1]
    assert any(f'"{key}"' in text for key in (*profile, "name"))


def test_what_serves_goes_on_serving_and_other_models_are_not_held_up(site, locked):
    locked(GEMMA, context_length=8192)
    site.apply()
    site.profile("m")["context_length"] = 32768
    plan = site.model("other").plan()
    assert [step.model for step in plan.steps] == ["other"] and "goes on serving" in plan.wait("m", "no_fit").reason


def test_another_profile_of_the_model_takes_over(site, locked):
    locked(GEMMA, code=1, context_length=32768)
    site.models["m"]["profiles"].append(site.profile("m") | {"name": "short", "priority": -1, "context_length": 8192})
    assert site.plan().one("start").profile.startswith("short")


@pytest.mark.parametrize(
    "profile",
    [
        {"env": {"VLLM_ALLOW_LONG_MAX_MODEL_LEN": "1"}},
        {"args": ["--hf-overrides", '{"max_position_embeddings": 32768}']},
        {"args": ["--hf-overrides.max_position_embeddings=32768"]},
    ],
    ids=str,
)
def test_a_limit_that_the_profile_lifts_is_no_conflict(site, locked, profile):
    locked(GEMMA, context_length=32768, **profile)
    assert site.plan().one("start") and not site.plan().warnings


def test_a_lock_file_that_does_not_know_the_rope_scaling_only_warns(site, locked):
    locked(shapes.VICUNA_16K, context_length=16384)
    lock = json.loads((site.folder / "llmgw.lock").read_text())
    for key in "heads", "extended_context":
        del lock["sources"]["hf://org/m"]["geometry"][key]
    site.files["llmgw.lock"] = json.dumps(lock)
    assert site.plan().one("start") and "run `llmgw lock`" in site.plan().warnings[0]


@pytest.mark.parametrize(
    "profile, message",
    [
        ({"engine": "llamacpp", "context_length": 200000}, "llama.cpp refuses longer requests"),
        ({"gpu_memory_mib": 9000}, "the weights alone take 15360 MiB"),
        ({"gpu_class": "a100-8g"}, "more than the class a100-8g has"),
    ],
)
def test_what_may_still_start_is_only_warned_of(locked, capsys, profile, message):
    assert not locked(**profile).fatal_conflict and message in capsys.readouterr().err


@pytest.mark.parametrize(
    "config, profile, message",
    [
        (shapes.GPT_OSS_20B | {"quantization_config": {"quant_method": "mxfp4"}}, {}, "mxfp4 quantization"),
        (GEMMA, {"args": ["--dtype", "bfloat16"]}, "--dtype bfloat16"),
        (GEMMA, {"gpu_memory_mib": "auto"}, "the estimate for gemma2 at 16 bits"),
    ],
)
def test_weights_and_arguments_keep_a_profile_off_gpus_that_are_too_old(site, locked, config, profile, message):
    site.node("old", T4, seen={"cuda": "13.0"})
    locked(config, 2**30, context_length=512, **profile)
    assert site.plan().one("start").node == "a"
    site.profile("m")["gpu_class"] = "t4-15g"
    del site.profile("m")["gpu"]
    assert f"{message} needs compute capability 8.0" in site.plan().wait("m", "no_fit").reason
