"""From a graph to a plan. `pipeline.py` lists the passes in order."""
