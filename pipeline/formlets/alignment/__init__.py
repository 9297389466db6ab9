"""Point correspondence, Procrustes alignment and warps."""
