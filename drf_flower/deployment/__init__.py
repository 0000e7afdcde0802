"""What sites and a coordinator on separate machines need around Flower."""
