"""What lies behind the Flower client and strategies, and the pinned node."""
