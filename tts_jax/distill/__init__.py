"""Trains a new drafter for a target, offline, with the passes and the loss of online adaptation."""
