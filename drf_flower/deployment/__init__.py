"""A study across machines: what `coordinate` and `site` do, and an app for stock nodes."""
