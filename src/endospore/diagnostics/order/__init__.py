"""Checking that all ranks issue the same collectives, in an order that cannot deadlock."""
