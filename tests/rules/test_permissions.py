from itertools import product

from osorch.rules.permissions import exceeds_ceiling, resolve_profile

PROFILES = ("read_only", "workspace", "network")


def test_only_an_explicit_request_exceeds_the_ceiling_and_none_exceeds_the_agent_limit():
    for requested, agent_limit, ceiling in product((None, *PROFILES), (None, *PROFILES), PROFILES):
        profile = resolve_profile(requested, agent_limit, ceiling)

        assert not exceeds_ceiling(profile, requested or ceiling)
        assert not exceeds_ceiling(profile, agent_limit or "network")
    assert resolve_profile(None, None, "network") == "workspace"
    assert resolve_profile("network", None, "read_only") == "network"
