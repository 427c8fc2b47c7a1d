"""Looking at specs without training: `explain`, `diff` and `validate --imports`."""
