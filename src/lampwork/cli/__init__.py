"""The `lampwork` command."""
