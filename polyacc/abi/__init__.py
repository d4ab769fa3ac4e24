"""What generated code and the runtime agree on: binaries, targets, settings and the layouts of shared structs."""
