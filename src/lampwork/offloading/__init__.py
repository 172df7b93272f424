"""Weights that rest elsewhere until their block runs. `docs/large-models.md` is its manual."""
