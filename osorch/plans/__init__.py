"""Plans, worker teams and review. Every track, merge and reviewer is an ordinary child."""
