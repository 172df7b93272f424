"""Offers `lw.attention` to transformers and diffusers, under the name "lampwork"."""
