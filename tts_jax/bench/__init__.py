"""Benchmarks, run with `python -m tts_jax.bench`."""
