"""Many runs at once: grids, the papers' tables, and reports. Nothing here is public API."""
