"""Our checkpoints and runs inside other libraries: `dcp`, `lightning`, `ray` and `transformers`."""
