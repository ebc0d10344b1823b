import pytest

from agent_rl import UsageError
from agent_rl.versions import check_version, stamped


@pytest.mark.parametrize("version", [stamped({})["format_version"], None, 1.0, "1"])
def test_a_known_version_passes_however_a_tool_spelled_it(version):
    check_version(version, "a.json")


@pytest.mark.parametrize("version", [2, 2.0, "10"])
def test_a_later_version_asks_for_an_upgrade(version):
    with pytest.raises(UsageError, match=r"a\.json has format version \d+, .* Upgrade"):
        check_version(version, "a.json")


@pytest.mark.parametrize("version", [True, -1, 1.5, float("nan"), "", "one", [1], "9" * 500])
def test_anything_else_is_refused_briefly(version):
    with pytest.raises(UsageError, match="whole number") as refusal:
        check_version(version, "a.json")
    assert len(str(refusal.value)) < 200
