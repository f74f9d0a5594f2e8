"""The data sets that have names: how each is fetched, prepared or drawn."""
