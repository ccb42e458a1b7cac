"""Capturing, saving, restoring and verifying state trees, in any format. Nothing here imports torch."""
