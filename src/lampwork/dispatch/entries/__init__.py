"""An entry says when a traced graph applies to a call, and how to call it."""
