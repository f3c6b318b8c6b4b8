"""Per format: its legal schemes, fused sets and exact bytes, its writer and its reader."""
