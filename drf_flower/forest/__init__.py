"""The engine: binning, growing, predicting and the model file."""
