"""Run a script on a Ray cluster. Needs the extra `endospore[ray]`."""

from endospore.integrations.ray.launching import run

__all__ = ["run"]
