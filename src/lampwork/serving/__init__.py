"""What an inference server uses beside `compile`. `docs/serving.md` is its manual."""
