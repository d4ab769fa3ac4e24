"""The files that pass between the stages. `docs/formats.md` specifies them."""
