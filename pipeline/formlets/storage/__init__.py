"""Zarr stores: checksummed arrays, leases, atomic commits and migration."""
