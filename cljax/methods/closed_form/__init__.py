"""Learners that gather sums and solve for their weights, with no gradient."""
