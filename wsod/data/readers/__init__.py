"""One reader for each layout. Each collects its problems in ``Dataset.problems``."""
