"""The command line: thin shells over the functions in `bitwright`."""
