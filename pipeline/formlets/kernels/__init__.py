"""Compiled code on bare arrays. It knows nothing of Dask, Zarr or xarray."""
