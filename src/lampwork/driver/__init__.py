"""`compile`: look up, capture, build, dispatch."""
