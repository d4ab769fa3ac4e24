"""The files that pass between the stages. `docs/internals/stages.md` specifies them."""
