"""`uzaleat bench`: the speed of a training step, and its profile."""
