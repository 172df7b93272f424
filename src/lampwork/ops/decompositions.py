"""Operators that are best said in other operators."""
