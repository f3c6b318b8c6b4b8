"""Cactus bundles."""
