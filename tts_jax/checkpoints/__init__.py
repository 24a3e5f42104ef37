"""Models in from the Hub or a folder; adapters in and out with Orbax."""
