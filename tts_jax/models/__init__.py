"""Language models in Flax: one transformer that reads blocks of tokens against a cache."""
