"""A regular package, so that a top-level `tests` of an installed library cannot shadow it."""
