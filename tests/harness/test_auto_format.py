"""`harness.tool_format=auto`: what it comes to, and which keys that changes."""

import json
import shutil

import pytest
from support.episodes import CHAT, harness, published_chat
from support.maths import write_rows
from support.models import REAL_MODEL
from support.swe import local_row

from rollbook.config.compose import choices, compose
from rollbook.errors import UnresolvedError
from rollbook.harness.dialect import FORMATS, Dialect
from rollbook.harness.formats.auto import written_format
from rollbook.model import identity
from rollbook.pipeline.model_facts import SHIPPED
from rollbook.pipeline.plan import make_plan
from rollbook.pipeline.tool_format import with_tool_format


@pytest.mark.parametrize(
    ("template", "name"),
    [
        *((template, "hermes") for template in ("qwen2_5", "qwen3", "qwen3_instruct_2507")),
        *((t, "qwen3_coder") for t in ("qwen3_coder", "qwen3_5_nothink", "nemotron_3_nano")),
        *((template, "fenced") for template in ("smollm2", "glm4moe", "llama3_1")),
    ],
)
def test_the_format_is_the_one_that_the_template_really_writes(template, name):
    chat, _ = published_chat(template)
    assert harness(chat).config.tool_format == name
    native = [other for other in FORMATS if Dialect(chat, other).native]
    assert native == ([] if name == "fenced" else [name])


def test_a_format_that_is_set_stands():
    assert harness(published_chat("qwen3")[0], tool_format="fenced").config.tool_format == "fenced"


def test_a_tool_that_no_fence_can_carry_gets_json():
    config = compose(["harness.tools=[bash,mine:search]"]).config
    assert with_tool_format(config).harness.tool_format == "hermes"


def test_mini_swe_agent_follows_the_template_too_and_else_writes_json():
    agent = compose(["harness=mini_swe_agent"]).config.harness.model_dump()
    assert harness(published_chat("qwen3_6")[0], **agent).config.tool_format == "qwen3_coder"
    assert harness(CHAT, **agent).config.tool_format == "hermes"


@pytest.fixture
def planned(tiny_model, tmp_path, monkeypatch):
    """Plans with a model of a published template, and gives the run's format and key."""
    monkeypatch.chdir(tmp_path)
    model = shutil.copytree(tiny_model, tmp_path / "model")

    def plan(template, *overrides):
        (model / "chat_template.jinja").write_text(published_chat(template)[1].chat_template)
        (job,) = make_plan([f"model.name={model}", *overrides]).of("train")
        return job.config.harness.tool_format, job.key

    return plan


def test_only_a_run_that_the_template_changes_gets_another_key(planned, tmp_path):
    fenced = "harness.tool_format=fenced"
    assert planned("smollm2") == planned("smollm2", fenced)
    auto = planned("qwen3_5_think")
    assert auto == planned("qwen3_5_think", "harness.tool_format=qwen3_coder")
    assert auto[1] != planned("qwen3_5_think", fenced)[1]

    sums = [{"question": "1+1?", "answer": "2"}]
    maths = f"tasks.path={write_rows(tmp_path / 'maths.jsonl', sums)}"
    assert planned("qwen3", maths) == planned("qwen3", maths, fenced)
    both = write_rows(tmp_path / "both.jsonl", [*sums, local_row(tmp_path / "repo")])
    assert planned("qwen3", maths, f"+tasks.suites.repos={both}")[0] == "hermes"


def test_the_released_format_is_in_no_key():
    assert "tool_format" not in compose(["harness.tool_format=fenced"]).config.harness.identity()


def test_a_template_is_also_found_among_the_tokenizers_settings(tiny_model, tmp_path):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    (model / "chat_template.jinja").unlink()
    config = compose([f"model.name={model}"]).config.model
    for given in ("tools", [{"name": "tool_use", "template": "tools"}]):
        (model / "tokenizer_config.json").write_text(json.dumps({"chat_template": given}))
        assert identity.chat_template(config) == "tools"


def test_the_default_models_template_is_as_the_table_says():
    model = compose([]).config.model
    template = identity.chat_template(model)
    assert (model.name, "<|im_start|>" in template) == (REAL_MODEL, True)
    assert written_format(template) == SHIPPED[model.revision].tool_format


def test_the_table_has_the_shipped_models():
    pinned = {compose([f"model={name}"]).config.model.revision for name in choices("model")}
    assert pinned == SHIPPED.keys()


def test_a_template_that_cannot_be_fetched_is_never_guessed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *_, **__: tmp_path)
    model = ["model.name=acme/model", f"model.revision={'a' * 40}"]
    with pytest.raises(UnresolvedError, match=r"or set harness\.tool_format"):
        make_plan(model)
    assert make_plan(model, dry_run=True).jobs
    model.append("harness.tool_format=hermes")
    with pytest.raises(UnresolvedError, match=r"or set algorithm\.routing_replay=false"):
        make_plan(model)
    assert make_plan([*model, "algorithm.routing_replay=false"]).jobs
