"""A run's results as tables, charts, HTML, CSV and JUnit XML."""
