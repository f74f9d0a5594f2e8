"""From what the readers found to a learner's inputs, in one way for a model's whole life.

`schema` has the `Schema`. `form` says what its inputs look like, and the other modules each do one
step for it: `roles` and `tabular` find a table's label, `columns` makes its features, `inputs`
brings arrays and images to one shape, `classes` numbers labels, `units` scales, and `unlabelled`
reads inputs that come with no label.
"""
