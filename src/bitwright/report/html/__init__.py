"""Self-contained pages, with no script and nothing to fetch."""
