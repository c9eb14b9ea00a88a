"""Every call into Ray and MLflow."""
