"""Each module looks for one kind of fault, and returns findings."""
