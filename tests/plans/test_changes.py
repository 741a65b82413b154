"""The differences between two plans."""

from osorch.contracts.plans import ResearchPlan
from osorch.plans.proposals import compare_plans
from tests.plans.plans import build_plan, build_track


def list_changes(old_tracks, new_tracks):
    old, new = (ResearchPlan(**build_plan(tracks)) for tracks in (old_tracks, new_tracks))
    return [(change.kind, change.place) for change in compare_plans(old, new)]


def test_added_removed_and_changed_tracks_are_listed():
    old_tracks = [build_track("a"), build_track("b"), build_track("c")]
    new_tracks = [build_track("a"), build_track("b", "2"), build_track("d")]

    assert list_changes(old_tracks, new_tracks) == [
        ("changed", "track b: code"),
        ("removed", "track c"),
        ("added", "track d"),
    ]


def test_equal_values_of_different_types_are_a_change():
    old_track, new_track = (build_track("a", parameters={"dose": dose}) for dose in (1, 1.0))

    assert list_changes([old_track], [new_track]) == [("changed", "track a: parameters")]
