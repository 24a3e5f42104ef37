"""Files, other processes and progress: what any part may need of the system."""
