"""Records a call at one size, and replays it: on the CPU as bound programs, and on a GPU as CUDA graphs."""
