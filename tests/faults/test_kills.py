"""A few of the fault harness's kills. `make faults` does them all."""

import pytest
from support.projects import rows

from faults.harness import open_harness
from faults.kills import survive
from faults.moments import kind_of
from faults.scenarios import SCENARIOS

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("kills")]


@pytest.fixture(scope="module")
def harness(tmp_path_factory):
    root = tmp_path_factory.mktemp("kills")
    with open_harness(root, root / "models") as opened:
        yield opened


@pytest.mark.thorough
def test_the_agent_that_is_killed_has_tools_top_ups_and_a_lag(harness):
    results = harness.unbroken(SCENARIOS["agent"]).end / "results"
    trained = rows(results, "FROM episodes WHERE split = 'train' AND fate = 'trained'")
    assert any(episode["n_steps"] > 1 and episode["model_patch"] for episode in trained)
    assert any(episode["min_version"] == episode["step"] - 2 for episode in trained)
    assert rows(results, "FROM episodes WHERE split = 'train' AND fate = 'flat'")
    assert any(episode["draw"] > 0 for episode in trained)


def test_kills_change_no_digest_and_a_job_that_outlives_its_driver_is_not_doubled(harness):
    unbroken = harness.unbroken(SCENARIOS["game"])

    def moment(kind, *words):
        fitting = (m for m in unbroken.moments if all(word in m for word in words))
        return next(m for m in fitting if kind_of(m) == kind)

    def evaluated(moments):
        return sorted(m for m in moments if m.startswith("job dump") and ": sample " in m)

    armed = {
        moment("manifest write", "job rft", "os.rename"): "itself",
        moment("checkpoint write", "job train", "000002/history"): "all",
        moment("table write", "job train", "half-write", "000004/segments"): "itself",
        moment("sampling", "job dump"): "driver and Snakemake",
    }
    broken = survive(harness, SCENARIOS["game"], armed)
    assert broken.fired().keys() == armed.keys()
    assert sum(name.endswith("manifest.json") for name in unbroken.outcome) == 10
    assert evaluated(broken.moments()) == evaluated(unbroken.moments)
