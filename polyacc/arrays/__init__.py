"""Arrays of other libraries, on the GPU or the host, and an array type of our own."""

from .device_array import DeviceArray, empty, synchronize, to_device, zeros

__all__ = ["DeviceArray", "empty", "synchronize", "to_device", "zeros"]
