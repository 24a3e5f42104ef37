"""The scheduler, the state that it keeps on the device, and its requests and their answers."""
