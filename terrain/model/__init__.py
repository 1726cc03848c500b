"""From tensors to sites: adapters say what each weight is, and read none."""
