"""Shows a run's results as tables, charts, HTML, CSV and JUnit XML. Start reading at `html`."""
