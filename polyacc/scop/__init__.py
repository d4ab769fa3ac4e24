"""The polyhedral model of a region, and how it is read from LLVM IR."""
