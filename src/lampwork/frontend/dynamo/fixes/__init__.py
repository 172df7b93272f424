"""Corrects what Dynamo traces unfaithfully, or reads without a guard. `setup.fixes` applies them all."""
