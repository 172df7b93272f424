"""Traces a repeated block once, and replays that trace for its siblings. `docs/internals/dispatch.md` has the rules."""
