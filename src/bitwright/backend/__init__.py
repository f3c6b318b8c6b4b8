"""Where the work runs: the device, its memory and threads, and local or Ray workers."""
