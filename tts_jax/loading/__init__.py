"""From names and options to weights on devices: the Hub, checkpoints, adapters, memory and the mesh."""
