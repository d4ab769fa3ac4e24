"""The folders mirror the packages. This is a package, so that none of them hides a real one of its name."""
