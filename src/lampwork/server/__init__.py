"""Serves generators and embedding models over HTTP, with OpenAI's routes."""
