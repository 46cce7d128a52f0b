"""Published models at their published size."""
