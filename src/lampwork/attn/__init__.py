"""One attention function, over several backends. `docs/attention.md` is its manual."""
