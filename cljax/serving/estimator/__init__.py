"""The parts of `Classifier`: its inputs, labels, scaling, learner and file."""
