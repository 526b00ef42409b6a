"""Biased top-k and its histogram: native kernels behind one C ABI, and the same in plain ops."""
