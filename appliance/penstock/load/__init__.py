"""The programs that put load on a disk. Each one's command line is built only here.

`perf` covers `penstock-perf`, `spdk` covers SPDK's programs, and `fio_jobs` covers fio. `fio` runs
`fio_loads` in guests, and `job_files` makes such loads of a user's own fio jobs.
`qualify` checks a drive.
"""
