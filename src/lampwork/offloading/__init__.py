"""Weights that rest elsewhere until their block runs. `docs/offload.md` is its manual."""
