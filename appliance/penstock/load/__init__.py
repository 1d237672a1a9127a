"""Load generators: fio and `penstock-perf`, their command lines and their results."""
