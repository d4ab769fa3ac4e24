"""What is kept on disk between processes: cache entries and tuned settings."""
