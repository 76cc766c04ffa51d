"""A folder for PYTHONPATH. It holds only `sitecustomize`, so that it hides no other module."""
