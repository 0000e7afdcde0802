"""Tables: their schema, reading them from files, and encoding them by column name."""
