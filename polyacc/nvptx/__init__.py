"""Kernels for NVIDIA GPUs: primitives, libdevice and PTX."""
