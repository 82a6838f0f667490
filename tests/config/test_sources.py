import pytest

from llmgw.config.problems import ConfigError
from llmgw.model.source import HubSource, hub_source, pinned, respelt

SITE = "https://huggingface.co"


@pytest.mark.parametrize(
    "written, meant",
    [
        ("Qwen/Qwen3-8B", "hf://Qwen/Qwen3-8B"),
        (f"{SITE}/Qwen/Qwen3-8B", "hf://Qwen/Qwen3-8B"),
        (f"{SITE}/Qwen/Qwen3-8B/tree/main", "hf://Qwen/Qwen3-8B"),
        (f"{SITE}/org/repo/tree/refs%2Fpr%2F3/fp8", "hf://org/repo/fp8@refs/pr/3"),
        (f"{SITE}/org/repo/blob/v2/w.gguf", "hf://org/repo/w.gguf@v2"),
        (f"{SITE}/org/repo/resolve/main/q/w.gguf?download=true", "hf://org/repo/q/w.gguf"),
        ("hf.co/unsloth/Qwen3-8B-GGUF:Q4_K_M", "hf://unsloth/Qwen3-8B-GGUF:Q4_K_M"),
        ("hf://Qwen/Qwen3-8B/", "hf://Qwen/Qwen3-8B"),
        ("hf:org/repo", "hf://org/repo"),
        ("hf://huggingface.co/org/repo", "hf://org/repo"),
        ("hf://models/org/repo", "hf://org/repo"),
        ("hf://org/repo/blob/main/w.gguf", "hf://org/repo/w.gguf"),
        ("hf://org/repo@v2:Q4_K_M", "hf://org/repo:Q4_K_M@v2"),
        (f"{SITE}/org/repo.git", "hf://org/repo"),
        (f"{SITE}/org/repo/discussions/4", "hf://org/repo"),
        (f"{SITE}/org/repo?show_file_info=w.gguf", "hf://org/repo/w.gguf"),
    ],
)
def test_a_source_as_people_write_it_is_refused_with_its_exact_spelling(site, written, meant):
    with pytest.raises(ConfigError) as refused:
        site.node("a").model("m", source=written).desired()
    assert [problem.hint for problem in refused.value.problems] == [f"write {meant}"]
    assert site.model("m", source=meant).desired()


@pytest.mark.parametrize(
    "written, file, revision",
    [
        ("hf://org/repo:Q4_K_M", ":Q4_K_M", None),
        ("hf://org/repo:UD-Q4_K_XL@v2", ":UD-Q4_K_XL", "v2"),
        ("hf://org/repo@main/w.gguf", "w.gguf", "main"),
        ("hf://org/repo@main/fp8", "fp8", "main"),
        ("hf://org/repo@v2/q/w.gguf", "q/w.gguf", "v2"),
        ("hf://org/repo@refs/pr/3/w.gguf", "w.gguf", "refs/pr/3"),
        ("hf://org/repo@refs/pr/3", None, "refs/pr/3"),
        ("hf://org/repo@release/2", None, "release/2"),
    ],
)
def test_a_quantization_and_a_revision_before_the_file_are_taken_and_can_be_pinned(written, file, revision):
    assert hub_source(written) == HubSource("org/repo", file, revision)
    assert hub_source(pinned(written, "a" * 40)) == HubSource("org/repo", file, "a" * 40)


@pytest.mark.parametrize("written", ["hf://org/repo/", "hf://org/repo/../x", "hf://org/repo/:Q4", "hf://org/repo:"])
def test_nothing_else_is_a_source_on_the_hub(written):
    assert not hub_source(written)


def test_a_relative_path_is_not_taken_for_a_repo():
    assert not respelt("models/w.gguf")
