"""What features are written with: questions to a spec, rules, and expressions."""
