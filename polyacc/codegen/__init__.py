"""Plans as LLVM IR, for every target."""
