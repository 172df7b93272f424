"""`compile`: finds the graph that applies to a call, and traces, builds and stores one when none does."""
