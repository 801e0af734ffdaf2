"""Finding what is wrong in a labelled dataset. docs/cleaning.md has the method."""
