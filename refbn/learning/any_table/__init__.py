"""One trained model for every graph. docs/explanation/any-table.md describes it."""
