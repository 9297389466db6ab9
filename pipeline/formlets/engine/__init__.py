"""The executor, and the Dask clusters that it runs on."""
