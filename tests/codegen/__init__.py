"""The generated host program."""
