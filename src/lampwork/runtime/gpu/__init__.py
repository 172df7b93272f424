"""Running a program on a GPU. Nothing here imports Triton, but for its interpreter."""
