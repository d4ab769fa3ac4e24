"""The driver, copies, faults and timers."""
