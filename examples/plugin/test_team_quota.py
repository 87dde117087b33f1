"""Run with `pytest examples/plugin`. No flag is needed."""

import pytest
from team_quota import TEAM, TeamQuota
from team_quota_faulty import CountsLazily, ForgetsTheLock, NeverRemoves

from racecheck import StateError
from refsched import Scheduler, check_plugin, make_node, make_pod

DRAFTS = {CountsLazily: "no-race", ForgetsTheLock: "no-race", NeverRemoves: "remove-undoes-add"}


@pytest.mark.parametrize("plugin", [TeamQuota, *DRAFTS])
def test_a_team_gets_three_pods_on_a_node(plugin):
    pods = [make_pod(f"web-{index}", labels={TEAM: "shop"}) for index in range(4)]
    with Scheduler([make_node("only"), *pods], plugins=[plugin]) as scheduler:
        scheduler.wait_until_idle()
        assert [*scheduler.placements().values()] == ["only", "only", "only", None]


def test_the_repaired_plugin_keeps_every_rule():
    summary = check_plugin(TeamQuota)
    assert {"Filter", "AddPod", "RemovePod", "Score", "Unreserve", "PostBind"} <= summary.phases.keys()


@pytest.mark.parametrize(("draft", "rule"), DRAFTS.items())
def test_each_draft_breaks_a_rule(draft, rule):
    with pytest.raises(StateError, match=f"breaks the rule {rule}"):
        check_plugin(draft)
