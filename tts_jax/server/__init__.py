"""An HTTP server that speaks OpenAI's API, as a client of the scheduler."""
