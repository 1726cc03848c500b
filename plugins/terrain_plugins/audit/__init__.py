"""`terrain audit`: the paper's quantitative claims, each beside a measurement and its chance level."""
