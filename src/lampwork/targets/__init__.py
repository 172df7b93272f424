"""What is particular to a kind of device: its passes, its costs, and the code that is written for it."""
