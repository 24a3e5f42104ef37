"""The most that a client may ask of the server. The queue's limit is an option."""

LARGEST_BODY = 2**23
MOST_CHOICES = 128
MOST_ECHOED_LOGPROBS = 2**20
LONGEST_SALT = 1024
# Stop strings are sought after each token in the scheduler's thread, so every client pays for them.
MOST_STOPS = 32
LONGEST_STOP = 128
SECONDS_TO_READ = 60
