"""Models and references that the tests share."""
