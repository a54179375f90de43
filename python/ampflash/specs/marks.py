"""`PYTHON_ONLY` marks a spec's field that C++ does not read. The bindings raise an error for any other unread field."""

PYTHON_ONLY = {"python_only": True}
