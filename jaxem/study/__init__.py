"""Studies of a fit: its optima, its curvature, its uncertainty, and the choice among models."""
