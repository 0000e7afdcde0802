"""One random forest across sites that cannot pool their rows."""
