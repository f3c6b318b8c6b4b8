"""AXQuant plans."""
