"""The target's pools, disks, snapshots, jobs and limits, as typed calls to it."""
