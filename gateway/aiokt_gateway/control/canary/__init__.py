"""A revision that runs beside the serving one, on pods of its own, and takes a share of the calls."""
