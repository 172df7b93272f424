"""Shape profiles: the sizes that each function has seen, in this process and in earlier runs of a job."""
