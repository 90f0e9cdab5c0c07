"""Adapters and resume state that releases stored. Megatron's are in tests/cluster/megatron."""

import pytest
import torch
from formats.learners import SAMPLES, assert_resumes
from peft import PeftModel
from support.learners import plain_model

from rollbook.learner.distributed import ranks

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("fsdp")]


@pytest.fixture(scope="module", autouse=True)
def _ranks_end():
    yield
    ranks.dismiss()


@pytest.mark.parametrize("sample", SAMPLES)
@pytest.mark.parametrize("arm", ["lora", "fsdp", "fsdp_lora"])
def test_a_stopped_run_goes_on_from_its_state_and_its_adapter_loads(sample, arm, tmp_path):
    now, then = assert_resumes(sample, arm, tmp_path)
    if "lora" in arm:
        expected = plain_model(then).state_dict()
        for adapter in (now / "adapter", then / "adapter"):
            adapted = PeftModel.from_pretrained(plain_model(tmp_path / "finished/model"), adapter)
            merged = adapted.merge_and_unload().state_dict()
            torch.testing.assert_close(merged, expected, rtol=0, atol=1e-4)
