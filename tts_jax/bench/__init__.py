"""What `tts-jax bench` measures."""
