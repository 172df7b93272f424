"""What `explain` says about a compiled function."""
