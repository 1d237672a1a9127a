"""The kinds of benchmark case. Each measures its own cases and prints their table."""
