"""Test-Time Speculation: the drafter learns from each verification pass."""
