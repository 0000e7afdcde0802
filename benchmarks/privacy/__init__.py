"""What a model, a coordinator and a site can tell of the rows. docs/privacy.md has the figures."""
