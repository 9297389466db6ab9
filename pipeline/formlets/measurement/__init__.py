"""Shape features, elastic distances and similarity search."""
