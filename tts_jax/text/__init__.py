"""Text in and out: prompts, chat templates, streaming and stop strings."""
