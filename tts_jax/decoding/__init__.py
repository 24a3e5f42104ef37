"""The decoding loop, as pure functions of weights and state."""
