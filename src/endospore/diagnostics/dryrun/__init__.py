"""Dry runs: running one rank of a script on tensors without data, to estimate what it needs."""
