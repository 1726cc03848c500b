"""From files to tensors that are described by their headers and read on demand."""
