"""The host side of decoding: what to compile, when to run it, and what came of it."""
