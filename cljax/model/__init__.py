"""One model that keeps learning: a `Spec`, a `Schema` and a state, which together are a `Trained`.

The command line, `Classifier` and a saved file all hold that one thing. Nothing here imports
`cljax.experiment`.
"""
