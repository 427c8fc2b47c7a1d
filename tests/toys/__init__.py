"""Small models, datasets and hooks that the specs of the tests name."""
