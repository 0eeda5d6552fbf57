"""The cases. Each subpackage is a family of components: their operations, invariants, stories and generators."""
