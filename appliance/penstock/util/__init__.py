"""Small helpers that know nothing of storage or guests."""
