"""Chooses each round's shape, and when to train, from acceptance so far and estimated costs.

Nothing here reads a clock or touches a device, so the same results always give the same plans.
"""
