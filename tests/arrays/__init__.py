"""Other libraries' arrays, and `DeviceArray`."""
