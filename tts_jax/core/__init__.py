"""The arrays that every part of decoding shares."""
