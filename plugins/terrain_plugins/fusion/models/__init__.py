"""The models that map frozen features into one space for text and images."""
