"""The protocol: sites answer requests, and each method is a conversation that asks them."""
