"""The turn's pipeline, the policy and the audit."""
