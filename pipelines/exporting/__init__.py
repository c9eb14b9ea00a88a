"""`export`: a model version as one file, for use without riskheads."""
