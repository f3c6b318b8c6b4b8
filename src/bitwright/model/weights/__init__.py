"""A checkpoint's weights: their places in the graph, how they are loaded, and the transforms applied to them."""
