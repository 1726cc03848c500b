"""From rows to Parquet files, and to what they say."""
