"""Makes a model ready to serve: sparse, quantized, exported or uploaded."""
