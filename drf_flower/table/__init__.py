"""Tables: their columns and labels, reading them from files, and encoding them as floats."""
