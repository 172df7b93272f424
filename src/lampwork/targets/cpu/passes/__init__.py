"""The rewrites that suit a CPU's caches, vectors and threads."""
