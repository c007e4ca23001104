"""Fused attention: finds `softmax(modify(q @ k.T)) @ v` in a plan, and never stores the scores."""
