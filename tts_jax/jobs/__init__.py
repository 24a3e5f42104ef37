"""Files of prompts and of results, and named sets."""
