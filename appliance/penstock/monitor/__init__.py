"""The target's counters and health, for `penstock top` and Prometheus."""
