"""Plane geometry: polygon repair, resampling, contours, moments and distances."""
