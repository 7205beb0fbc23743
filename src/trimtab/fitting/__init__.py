"""Fits a model of a plant to logged episodes, and says how far the data bears it out."""
