"""Whether a compiled model gives eager's answers, and if not, where and why."""
