"""From a Hub id or a path to the files of one model."""
