"""Penstock's harness: sets up the target and a libvirt fleet, runs fio on it and reports.

Each module does one job. `penstock.cli` is a thin layer over their functions.
"""
