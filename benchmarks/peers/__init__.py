"""The same jobs as a competent user would write them without riskheads."""
