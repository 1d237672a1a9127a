"""Calls to other hosts, each of which has Penstock installed and is reached by SSH."""
