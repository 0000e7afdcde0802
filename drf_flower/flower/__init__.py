"""What lies behind the Flower client and strategies, and our own node and SuperLink."""
