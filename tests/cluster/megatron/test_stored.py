import pytest
from formats.learners import SAMPLES, assert_resumes


@pytest.mark.parametrize("sample", SAMPLES)
def test_a_run_goes_on_from_the_state_that_a_release_stored(sample, tmp_path):
    assert_resumes(sample, "megatron", tmp_path)
