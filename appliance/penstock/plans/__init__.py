"""Test plans: loading one, scaling it to this host, running it and judging the results."""
