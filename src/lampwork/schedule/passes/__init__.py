"""The rewrites that suit every target."""
