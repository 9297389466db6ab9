"""Warps of the plane between shapes, and their application to landmarks and images."""
