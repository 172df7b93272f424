"""`quantize`, `calibration` and `keep_float`: what is settled about weights before a graph is compiled."""
