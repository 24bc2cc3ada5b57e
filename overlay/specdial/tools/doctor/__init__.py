"""`specdial doctor`: what a launch would get, without loading a model."""
