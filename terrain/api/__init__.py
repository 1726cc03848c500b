"""The verbs that the commands and Python programs share."""
