"""A seeded run of random faults on real processes. docs/faults.md describes it."""
