"""Tools for understanding a compiled model: reports, kernel timings and bisection."""
