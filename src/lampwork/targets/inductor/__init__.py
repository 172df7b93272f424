"""Hands an FX graph to Inductor, or to AOTInductor for a package."""
