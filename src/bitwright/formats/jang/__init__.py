"""JANG bundles."""
