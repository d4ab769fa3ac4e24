"""Running a compiled region: device memory, copies, launches and threads."""
