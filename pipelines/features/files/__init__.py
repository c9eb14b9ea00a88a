"""Users' own files: listing them, and decoding Parquet and tensors."""
