"""`PYTHON_ONLY` marks a dataclass field that C++ does not need. Any other field that C++ ignores is an error."""

PYTHON_ONLY = {"python_only": True}
