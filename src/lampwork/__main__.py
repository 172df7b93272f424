"""`python -m lampwork`."""

from lampwork.cli.app import app

app(prog_name="lampwork")
